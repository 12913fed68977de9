#include "rowwise/softmax/softmax.cuh"

namespace merganser::rowwise {

template void softmax_gpu<Tier::sm80>(const SoftmaxProblem&, const Context&);
template void softmax_backward_gpu<Tier::sm80>(const SoftmaxBackwardProblem&, const Context&);

}  // namespace merganser::rowwise
