#include "moe/top_k/long_rows.cuh"

namespace merganser::topk {

template void launch_long_rows<Tier::sm90>(const TopKProblem&, const LongRowConfig&,
                                           const Context&);

}  // namespace merganser::topk
