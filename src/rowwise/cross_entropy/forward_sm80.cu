#include "rowwise/cross_entropy/forward.cuh"

namespace merganser::rowwise {

template void launch_rows<Tier::sm80>(const LossProblem&, const Teams&, const Context&);

}  // namespace merganser::rowwise
