#include "core/parallel.h"
#include "gemm/quantized/sweep.h"

namespace merganser::matmul::quantized {

void Sweep::run_on_cpu() const {
  const auto run_row = [&](const auto& function, std::int64_t row) {
    for (int column = 0; column < columns; ++column)
      function(Index{row / rows, static_cast<int>(row % rows), column});
  };
  // Most take at least kRowCodes elements for each Index.
  parallel_for(matrices * rows, 200.0 * matrices * rows * columns, [&](std::int64_t row) {
    std::visit([&](const auto& function) { run_row(function, row); }, body);
  });
}

}  // namespace merganser::matmul::quantized
