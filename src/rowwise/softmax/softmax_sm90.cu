#include "rowwise/softmax/softmax.cuh"

namespace merganser::rowwise {

template void launch_rows<Tier::sm90>(const SoftmaxProblem&, const Teams&, const Context&);
template void launch_rows<Tier::sm90>(const SoftmaxBackwardProblem&, const Teams&, const Context&);

}  // namespace merganser::rowwise
