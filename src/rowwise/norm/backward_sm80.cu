#include "rowwise/norm/backward.cuh"

namespace merganser::rowwise {

template void norm_backward_gpu<Tier::sm80>(const NormBackwardProblem&, const Context&);

}  // namespace merganser::rowwise
