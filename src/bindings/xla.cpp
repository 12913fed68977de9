// JAX's way in: one XLA FFI handler for each platform. They name no operator.
//
// Exported programs store these calls, so everything goes by name and the format only grows:
//   attribute "op"        the operator
//   attribute "operands"  the names of the arguments and then of the results, parted by commas
//   other attributes      options; one left out has its default
//   the last result       the workspace
#include <cstring>
#include <ranges>
#include <sstream>
#include <vector>

#include "core/check.h"
#include "core/registry.h"
#include "xla/ffi/api/ffi.h"

namespace merganser {
namespace {

namespace ffi = xla::ffi;

template <typename T>
T value_of(ffi::ErrorOr<T> result) {
  if (result.has_error()) throw InvalidArgument(result.error().message());
  return *result;
}

DType to_dtype(const Check& check, std::string_view name, ffi::DataType dtype) {
  switch (dtype) {
    case ffi::BF16: return DType::bfloat16;
    case ffi::F16: return DType::float16;
    case ffi::F32: return DType::float32;
    case ffi::F8E4M3FN: return DType::float8_e4m3fn;
    case ffi::S32: return DType::int32;
    case ffi::S64: return DType::int64;
    case ffi::U8: return DType::uint8;
    case ffi::S8: return DType::int8;
    case ffi::PRED: return DType::boolean;
    default: check.unknown_dtype(name, concat(dtype));
  }
}

Value read_option(const Operator::FieldInfo& field, const ffi::Dictionary& attributes) {
  if (!attributes.contains(field.name)) return {};
  if (field.type == "bool") return value_of(attributes.get<bool>(field.name));
  if (field.type == "int") return value_of(attributes.get<std::int64_t>(field.name));
  if (field.type == "float") return value_of(attributes.get<double>(field.name));
  return value_of(attributes.get<std::string_view>(field.name));
}

// An updated operand comes as an argument and again as a result, which should be the same memory.
// But in a loop, XLA may put a slice of the stacked results in the place of the second.
void take_over(const ffi::AnyBuffer& result, const Tensor& argument, const Context& context) {
  if (result.untyped_data() == argument.data || result.size_bytes() == 0) return;
  if (context.device.type == DeviceType::cpu) {
    std::memcpy(result.untyped_data(), argument.data, result.size_bytes());
  } else {
    gpu::copy(result.untyped_data(), argument.data, result.size_bytes(), context);
  }
}

void call(Context context, ffi::RemainingArgs arguments, ffi::RemainingRets results,
          const ffi::Dictionary& attributes) {
  const Operator& op = find_operator(value_of(attributes.get<std::string_view>("op")));
  const Check check(op.name);
  std::vector<Value> values;
  values.reserve(op.fields.size());
  for (const auto& field : op.fields) {
    values.push_back(field.role == Role::option ? read_option(field, attributes) : Value());
  }

  const auto buffer_at = [&](std::size_t i) {
    return i < arguments.size() ? value_of(arguments.get<ffi::AnyBuffer>(i))
                                : *value_of(results.get<ffi::AnyBuffer>(i - arguments.size()));
  };
  std::size_t position = 0;
  const auto operands = value_of(attributes.get<std::string_view>("operands"));
  for (const auto piece : std::views::split(operands, ',')) {
    const std::string_view name(piece.begin(), piece.end());
    const auto field = std::ranges::find(op.fields, name, &Operator::FieldInfo::name);
    check.that(field != op.fields.end(), name, "this release has no such operand");
    const ffi::AnyBuffer buffer = buffer_at(position++);
    const auto shape = buffer.dimensions();
    Value& value = values[field - op.fields.begin()];
    if (const auto* argument = std::get_if<Tensor>(&value)) take_over(buffer, *argument, context);
    value = Tensor(buffer.untyped_data(), to_dtype(check, name, buffer.element_type()),
                   context.device, std::span(shape.begin(), shape.size()));
  }

  const ffi::AnyBuffer workspace = buffer_at(position);
  context.workspace = workspace.untyped_data();
  context.workspace_size = workspace.size_bytes();
  op.run(values, context);
}

ffi::Error guarded_call(const Context& context, ffi::RemainingArgs arguments,
                        ffi::RemainingRets results, const ffi::Dictionary& attributes) {
  try {
    call(context, arguments, results, attributes);
    return ffi::Error::Success();
  } catch (const InvalidArgument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const Unsupported& error) {
    return {ffi::ErrorCode::kUnimplemented, error.what()};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(error.what());
  }
}

ffi::Error on_cpu(ffi::RemainingArgs arguments, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded_call({.device = Device::cpu()}, arguments, results, attributes);
}

ffi::Error on_cuda(void* stream, std::int32_t device, ffi::RemainingArgs arguments,
                   ffi::RemainingRets results, ffi::Dictionary attributes) {
  return guarded_call({.device = Device::cuda(device), .stream = stream}, arguments, results,
                      attributes);
}

}  // namespace
}  // namespace merganser

extern "C" MERGANSER_API XLA_FFI_Error* merganser_xla_cpu(XLA_FFI_CallFrame* call_frame);
extern "C" MERGANSER_API XLA_FFI_Error* merganser_xla_cuda(XLA_FFI_CallFrame* call_frame);

XLA_FFI_DEFINE_HANDLER_SYMBOL(merganser_xla_cpu, merganser::on_cpu,
                              xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs());

XLA_FFI_DEFINE_HANDLER_SYMBOL(merganser_xla_cuda, merganser::on_cuda,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<void*>>()
                                  .Ctx<xla::ffi::DeviceOrdinal>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attrs(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
