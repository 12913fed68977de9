#include "rowwise/cross_entropy/forward.cuh"

namespace merganser::rowwise {

template void cross_entropy_gpu<Tier::sm90>(const CrossEntropyProblem&, const Context&);

}  // namespace merganser::rowwise
