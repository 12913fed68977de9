// Python's way in, for PyTorch and for whatever else speaks DLPack. It names no operator.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "autotune/session.h"
#include "core/check.h"
#include "core/outputs.h"
#include "core/registry.h"
#include "core/tuning.h"

namespace merganser {
namespace {

namespace ffi = tvm::ffi;
using Arguments = std::span<const ffi::AnyView>;
using Record = ffi::Map<ffi::String, ffi::Any>;

ffi::String text(std::string_view view) { return {view.data(), view.size()}; }
std::string_view view_of(const ffi::String& string) { return {string.data(), string.size()}; }

// Short strings lie inside `argument`, so it must be the caller's own and not a copy.
std::optional<std::string_view> string_in(const ffi::AnyView& argument) {
  const auto& raw = reinterpret_cast<const TVMFFIAny&>(argument);
  if (raw.type_index == kTVMFFIRawStr) return raw.v_c_str;
  if (raw.type_index == kTVMFFISmallStr) return std::string_view(raw.v_bytes, raw.small_str_len);
  if (raw.type_index != kTVMFFIStr) return {};
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(raw.v_obj);
  return std::string_view(bytes->data, bytes->size);
}

// One call's arguments: the operator's name, `extra` more, and then a value for each field.
class Call {
 public:
  Call(Arguments arguments, std::size_t extra)
      : op_(find_operator(!arguments.empty() ? string_in(arguments[0]).value_or("") : "")),
        check_(op_.name) {
    const std::size_t first = 1 + extra;
    check_.that(arguments.size() == first + op_.fields.size(), "arguments", "expected ",
                first + op_.fields.size(), ", got ", arguments.size());
    values_.reserve(op_.fields.size());
    for (const auto& field : op_.fields) {
      values_.push_back(to_value(field.name, arguments[first + values_.size()]));
    }
  }

  [[nodiscard]] const Operator& op() const { return op_; }
  [[nodiscard]] Values values() const { return values_; }

  void set(std::size_t field, const ffi::AnyView& argument) {
    values_.at(field) = to_value(op_.fields.at(field).name, argument);
  }

  // That of the first tensor; the operator checks that the others agree.
  [[nodiscard]] Device device() const {
    for (const Value& value : values_) {
      if (const auto* tensor = std::get_if<Tensor>(&value)) return tensor->device;
    }
    return {};
  }

  [[nodiscard]] Device to_device(std::string_view name, DLDevice device) const {
    if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
    check_.that(device.device_type == kDLCPU || device.device_type == kDLCUDAHost, name,
                "expected a CPU or CUDA tensor, got DLPack device type ", device.device_type);
    return Device::cpu();
  }

 private:
  [[nodiscard]] DType to_dtype(std::string_view name, DLDataType dtype) const {
    const auto is = [&](int code, int bits) { return dtype.code == code && dtype.bits == bits; };
    if (is(kDLBfloat, 16)) return DType::bfloat16;
    if (is(kDLFloat, 16)) return DType::float16;
    if (is(kDLFloat, 32)) return DType::float32;
    if (is(kDLFloat8_e4m3fn, 8)) return DType::float8_e4m3fn;
    if (is(kDLInt, 32)) return DType::int32;
    if (is(kDLInt, 64)) return DType::int64;
    if (is(kDLUInt, 8)) return DType::uint8;
    if (is(kDLInt, 8)) return DType::int8;
    if (is(kDLBool, 8)) return DType::boolean;
    check_.unknown_dtype(name, ffi::DLDataTypeToString(dtype).c_str());
  }

  [[nodiscard]] Value to_value(std::string_view name, const ffi::AnyView& argument) const {
    if (argument == nullptr) return {};
    if (const auto string = string_in(argument)) return *string;
    if (const auto flag = argument.as<bool>()) return *flag;
    if (const auto integer = argument.as<std::int64_t>()) return *integer;
    if (const auto real = argument.as<double>()) return *real;
    if (const auto tensor = argument.try_cast<DLTensor*>()) {
      const DLTensor& t = **tensor;
      check_.that(t.ndim <= Tensor::kMaxRank, name, "expected at most 8 axes, got ", t.ndim);
      const auto rank = static_cast<std::size_t>(t.ndim);
      return Tensor(static_cast<char*>(t.data) + t.byte_offset, to_dtype(name, t.dtype),
                    to_device(name, t.device), std::span(t.shape, rank),
                    std::span(t.strides, t.strides != nullptr ? rank : 0));
    }
    // While tracing, a tensor is only a (dtype, shape).
    const auto pair = argument.cast<ffi::Array<ffi::Any>>();
    const auto shape = pair[1].cast<ffi::Shape>();
    check_.that(shape.size() <= Tensor::kMaxRank, name, "expected at most 8 axes, got ",
                shape.size());
    return Tensor(nullptr, check_.dtype_named(name, view_of(pair[0].cast<ffi::String>())),
                  Device::cpu(), std::span(shape.data(), shape.size()));
  }

  const Operator& op_;
  Check check_;
  std::vector<Value> values_;
};

ffi::Any launch(const Call& call, const ffi::AnyView& workspace_or_none) {
  Context context{.device = call.device()};
  if (context.device.type == DeviceType::cuda) {
    context.stream = TVMFFIEnvGetStream(kDLCUDA, context.device.index);
  }
  if (workspace_or_none != nullptr) {
    const DLTensor& workspace = *workspace_or_none.cast<DLTensor*>();
    context.workspace = static_cast<char*>(workspace.data) + workspace.byte_offset;
    context.workspace_size = ffi::GetDataSize(workspace);
  }
  call.op().run(call.values(), context);
  return nullptr;
}

// (name, workspace or None, *values)
ffi::Any run(Arguments arguments) { return launch(Call(arguments, 1), arguments[1]); }

// (*tensors or None): a hash of all but their contents, in a third of the time that Python needs.
ffi::Any hash_layouts(Arguments arguments) {
  std::uint64_t hash = 1;
  const auto mix = [&](std::uint64_t word) {
    const auto product =
        static_cast<__uint128_t>(hash ^ word) * 0x9e3779b97f4a7c15 + 0x2545f4914f6cdd1d;
    hash = static_cast<std::uint64_t>(product ^ product >> 64);
  };
  for (const ffi::AnyView& argument : arguments) {
    const DLTensor* t = argument == nullptr ? nullptr : argument.cast<DLTensor*>();
    mix(t != nullptr ? t->ndim + 1 : 0);
    if (t == nullptr) continue;
    mix(t->dtype.code << 8 | t->dtype.bits);
    mix(std::int64_t{t->device.device_id} << 8 | t->device.device_type);
    mix((reinterpret_cast<std::uintptr_t>(t->data) + t->byte_offset) % 16);
    for (int axis = 0; axis < t->ndim; ++axis) {
      mix(t->shape[axis]);
      mix(t->strides != nullptr ? t->strides[axis] : 0);
    }
  }
  return static_cast<std::int64_t>(hash);
}

// (name, requests, *values), with the numbers of symbols for sizes.
ffi::Any outputs(Arguments arguments) {
  const Call call(arguments, 1);
  Outputs::Requests requests;
  for (const auto& [option, value] : arguments[1].cast<ffi::Map<ffi::String, ffi::String>>())
    requests.emplace(view_of(option), view_of(value));
  Outputs outputs(requests);
  call.op().outputs(call.values(), outputs);
  ffi::Array<ffi::Array<ffi::Any>> records;
  for (const Outputs::Output& output : outputs.stated()) {
    ffi::Array<ffi::String> shape;
    for (const Size& size : output.sizes.axes) shape.push_back(size.formula());
    records.push_back({text(output.name), text(output.when.value_or(1).formula()), shape,
                       text(traits_of(output.type.dtype).name)});
  }
  return records;
}

// (name, *values)
ffi::Any workspace_size(Arguments arguments) {
  const Call call(arguments, 0);
  return static_cast<std::int64_t>(call.op().workspace_size(call.values()));
}

// (name, device, *values)
ffi::Any select(Arguments arguments) {
  const Call call(arguments, 1);
  const Device device = call.to_device("device", arguments[1].cast<DLDevice>());
  return text(call.op().select(call.values(), device_info(device)));
}

// (name, compute capability, *values): for a card that need not be here.
ffi::Any select_for_capability(Arguments arguments) {
  const Call call(arguments, 1);
  const DeviceInfo card{
      .device = Device::cuda(0), .name = "GPU", .capability = arguments[1].cast<int>()};
  return text(call.op().select(call.values(), card));
}

Record describe_operator(const Operator& op) {
  constexpr std::array kRoles{"input", "updated", "output", "option"};
  ffi::Array<Record> fields;
  for (const auto& field : op.fields) {
    fields.push_back({{"name", text(field.name)},
                      {"role", kRoles[static_cast<int>(field.role)]},
                      {"type", text(field.type)},
                      {"optional", field.optional}});
  }
  ffi::Array<Record> variants;
  for (const auto& variant : op.variants) {
    variants.push_back({{"name", text(variant.name)},
                        {"summary", text(variant.summary)},
                        {"opt_in", is_opt_in(variant.tier)}});
  }
  return {{"fields", fields}, {"variants", variants}, {"uses_workspace", op.uses_workspace}};
}

// ()
ffi::Any describe_operators(Arguments /*arguments*/) {
  Record records;
  for (const Operator& op : operators()) records.Set(text(op.name), describe_operator(op));
  return records;
}

// ()
ffi::Any describe_build(Arguments /*arguments*/) {
  const BuildInfo build = build_info();
  return Record{{"version", text(build.version)},
                {"compiler", text(build.compiler)},
                {"cuda", text(build.cuda)},
                {"architectures", text(build.architectures)}};
}

// (): what is wrong with the installed driver, or nothing.
ffi::Any driver_problem(Arguments /*arguments*/) {
  const auto problem = gpu::driver_problem();
  return problem ? ffi::Any(ffi::String(*problem)) : ffi::Any();
}

// (): the CPU and then each GPU, with why any variant cannot run there.
ffi::Any describe_devices(Arguments /*arguments*/) {
  ffi::Array<Record> records;
  for (int index = -1; index < gpu::device_count(); ++index) {
    const DeviceInfo& info = device_info(index < 0 ? Device::cpu() : Device::cuda(index));
    Record refusals;
    for (const Operator& op : operators()) {
      for (const auto& variant : op.variants) {
        if (const Refusal refusal = tier_refusal(variant.tier, info)) {
          refusals.Set(concat(op.name, ".", variant.name), ffi::String(*refusal));
        }
      }
    }
    records.push_back({{"device", ffi::String(concat(info.device))},
                       {"name", ffi::String(info.name)},
                       {"capability", info.capability},
                       {"multiprocessors", info.multiprocessors},
                       {"refusals", refusals}});
  }
  return records;
}

// With the keys of a tuning file.
Record describe_tuning(std::span<const tuning::Entry> entries,
                       std::span<const std::string> warnings) {
  const auto time = [](std::optional<double> given) {
    return given ? ffi::Any(*given) : ffi::Any();
  };
  ffi::Array<Record> records;
  for (const tuning::Entry& entry : entries) {
    Record choice;
    for (const auto& [option, value] : entry.choice) choice.Set(option, text(value));
    records.push_back({{"card", text(entry.card)},
                       {"operator", text(entry.op)},
                       {"shape", text(entry.shape)},
                       {"choice", choice},
                       {"microseconds", time(entry.microseconds)},
                       {"untuned_microseconds", time(entry.untuned_microseconds)}});
  }
  ffi::Array<ffi::String> notes;
  for (const std::string& warning : warnings) notes.push_back(text(warning));
  return {{"entries", records}, {"warnings", notes}};
}

std::string only_string(Arguments arguments) {
  const auto string = arguments.size() == 1 ? string_in(arguments[0]) : std::nullopt;
  if (!string) throw InvalidArgument("expected one string");
  return std::string(*string);
}

// (path)
ffi::Any read_tuning(Arguments arguments) {
  const std::string path = only_string(arguments);
  const std::vector<tuning::Entry> entries = tuning::read_file(path);
  std::vector<std::string> warnings;
  if (const auto warning = tuning::warning_about(entries, path)) warnings.push_back(*warning);
  return describe_tuning(entries, warnings);
}

// (the text of a tuning file)
ffi::Any apply_tuning(Arguments arguments) {
  tuning::apply(tuning::parse(only_string(arguments), "Tuning"));
  return nullptr;
}

// ()
ffi::Any start_autotune(Arguments /*arguments*/) {
  autotune::start();
  return nullptr;
}

// ()
ffi::Any finish_autotune(Arguments /*arguments*/) {
  const autotune::Findings findings = autotune::finish();
  return describe_tuning(findings.entries, findings.warnings);
}

int raise(const char* kind, const std::exception& error) {
  TVMFFIErrorSetRaisedFromCStr(kind, error.what());
  return -1;
}

// The one place where the library's exceptions become Python's.
int guarded(const auto& function, const TVMFFIAny* arguments, int count, TVMFFIAny* result) {
  try {
    *reinterpret_cast<ffi::Any*>(result) =
        function(Arguments(reinterpret_cast<const ffi::AnyView*>(arguments), count));
    return 0;
  } catch (const InvalidArgument& error) {
    return raise("ValueError", error);
  } catch (const Unsupported& error) {
    return raise("NotImplementedError", error);
  } catch (const ffi::Error& error) {
    return raise("TypeError", error);
  } catch (const std::exception& error) {
    return raise("RuntimeError", error);
  }
}

// `run` with the options read once. It takes a workspace or None, and the fields that were named.
class BoundCall {
 public:
  explicit BoundCall(Arguments arguments)
      : kept_(arguments.begin(), arguments.end()),
        fields_(arguments[1].cast<ffi::Shape>()),
        call_(Arguments(reinterpret_cast<const ffi::AnyView*>(kept_.data()), kept_.size()), 1) {}

  ffi::Any operator()(Arguments arguments) const {
    if (arguments.size() != 1 + fields_.size())
      throw InvalidArgument("expected a value for each field");
    Call call = call_;
    for (std::size_t i = 0; i < fields_.size(); ++i) call.set(fields_[i], arguments[1 + i]);
    return launch(call, arguments[0]);
  }

 private:
  std::vector<ffi::Any> kept_;  // The call's strings lie in these.
  ffi::Shape fields_;
  Call call_;
};

// (name, the numbers of the fields that come later, *values)
ffi::Any bind(Arguments arguments) {
  return ffi::Function::FromExternC(
      new BoundCall(arguments),
      [](void* self, const TVMFFIAny* given, std::int32_t count, TVMFFIAny* result) {
        return guarded(*static_cast<const BoundCall*>(self), given, count, result);
      },
      [](void* self) { delete static_cast<BoundCall*>(self); });
}

}  // namespace
}  // namespace merganser

#define MERGANSER_EXPORT(function)                                                           \
  extern "C" MERGANSER_API int __tvm_ffi_##function(void*, const TVMFFIAny* arguments,       \
                                                    std::int32_t count, TVMFFIAny* result) { \
    return merganser::guarded(merganser::function, arguments, count, result);                \
  }

MERGANSER_EXPORT(run)
MERGANSER_EXPORT(bind)
MERGANSER_EXPORT(hash_layouts)
MERGANSER_EXPORT(outputs)
MERGANSER_EXPORT(workspace_size)
MERGANSER_EXPORT(select)
MERGANSER_EXPORT(select_for_capability)
MERGANSER_EXPORT(describe_operators)
MERGANSER_EXPORT(describe_build)
MERGANSER_EXPORT(driver_problem)
MERGANSER_EXPORT(describe_devices)
MERGANSER_EXPORT(read_tuning)
MERGANSER_EXPORT(apply_tuning)
MERGANSER_EXPORT(start_autotune)
MERGANSER_EXPORT(finish_autotune)
