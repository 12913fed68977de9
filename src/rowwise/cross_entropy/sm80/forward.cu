#include "rowwise/cross_entropy/forward.cuh"

namespace merganser::rowwise {

template void launch_rows<Tier::sm80>(const LossProblem&, const RowConfig&, const Context&);

}  // namespace merganser::rowwise
