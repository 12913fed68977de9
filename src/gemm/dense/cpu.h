#pragma once

#include "gemm/mainloop/cpu.h"

namespace merganser::matmul {

// The CPU tier's product, with a b that comes from `read_b` if that is set.
void multiply_on_cpu(const Product& product, const Fusion& fusion, const cpu::RowReader& read_b);

}  // namespace merganser::matmul
