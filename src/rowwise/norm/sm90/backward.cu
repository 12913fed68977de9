#include "rowwise/norm/backward.cuh"

namespace merganser::rowwise {

template void launch_rows<Tier::sm90>(const NormBackwardProblem&, const RowConfig&, const Context&);

}  // namespace merganser::rowwise
