#include "core/parallel.h"
#include "gemm/formats/elements.h"
#include "gemm/quantized/rounding.h"

namespace merganser::matmul::quantized {

void RowRounding::run_on_cpu() const {
  parallel_for(rows, 20.0 * rows * columns, [&](std::int64_t row) {
    const std::int64_t source = source_of(static_cast<int>(row));
    const auto x = [&](int column) { return source < 0 ? 0 : cpu::load(in, source, column); };
    std::uint32_t largest = 0;
    for (int i = 0; i < columns; ++i) largest = std::max(largest, fp8::magnitude_bits(x(i)));
    const fp8::Quantizer quantizer(largest);
    cpu::store(quantizer.scale(), scales, row);
    for (int i = 0; i < columns; ++i) cpu::store(e4m3_value(quantizer.value(x(i))), values, row, i);
  });
}

}  // namespace merganser::matmul::quantized
