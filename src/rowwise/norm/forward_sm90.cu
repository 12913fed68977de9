#include "rowwise/norm/forward.cuh"

namespace merganser::rowwise {

template void norm_gpu<Tier::sm90>(const NormProblem&, const Context&);

}  // namespace merganser::rowwise
