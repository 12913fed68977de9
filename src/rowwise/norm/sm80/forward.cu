#include "rowwise/norm/forward.cuh"

namespace merganser::rowwise {

template void launch_rows<Tier::sm80>(const NormProblem&, const RowConfig&, const Context&);

}  // namespace merganser::rowwise
