#include "rowwise/softmax/kernel.cuh"

namespace merganser::rowwise {

template void launch_rows<Tier::sm90>(const SoftmaxProblem&, const RowConfig&, const Context&);
template void launch_rows<Tier::sm90>(const SoftmaxBackwardProblem&, const RowConfig&,
                                      const Context&);

}  // namespace merganser::rowwise
