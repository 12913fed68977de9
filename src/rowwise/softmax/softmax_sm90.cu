#include "rowwise/softmax/softmax.cuh"

namespace merganser::rowwise {

template void softmax_gpu<Tier::sm90>(const SoftmaxProblem&, const Context&);
template void softmax_backward_gpu<Tier::sm90>(const SoftmaxBackwardProblem&, const Context&);

}  // namespace merganser::rowwise
