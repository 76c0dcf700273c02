// Replaces every CUDA kernel of ATen with its CPU kernel, which the emulated stream runs.
//
// A call is first rehearsed on the caller's thread, on zeros, for the shapes of its results and for
// any error in its arguments. torch's own allocator then makes the results, and the real run is
// enqueued. As with a real launch, that holds no reference to a tensor, so the allocator may hand
// the memory out again at once. It needs no GIL, which a blocked caller may hold.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <set>
#include <shared_mutex>
#include <thread>

#include "abi/extension.hpp"

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using hetccl::emulation::Location;
using hetccl::emulation::Range;
using torch::jit::Stack;
using Names = const std::set<std::string>;

// These launch nothing, so torch's own code stays.
Names kNoKernel = {"aten::empty",
                   "aten::empty_strided",
                   "aten::resize_",
                   "aten::set_",
                   "aten::is_set_to",
                   "aten::record_stream",
                   "aten::_fused_sdp_choice",
                   "aten::_local_scalar_dense",
                   "aten::_efficientzerotensor"};
// The CPU cannot run these. emulated_operators.py writes them with other operators.
Names kComposed = {"aten::batch_norm_stats",          "aten::batch_norm_gather_stats_with_counts",
                   "aten::batch_norm_elemt",          "aten::batch_norm_backward_reduce",
                   "aten::batch_norm_backward_elemt", "aten::_softmax",
                   "aten::_softmax_backward_data",    "aten::_log_softmax",
                   "aten::_log_softmax_backward_data"};
// The shapes of their results depend on the data, though no tag says so.
Names kDataDependent = {"aten::unique_dim", "aten::_unique"};
// Zeros would fail these, which have no result to rehearse.
Names kAssertions = {"aten::_assert_async"};

// A race is found only while the earlier work is unfinished, so each kernel takes at least this.
constexpr std::chrono::microseconds kKernelTime(200);

// Kernels hold it shared. It is taken for good at exit, before libtorch is torn down.
auto& torch_is_alive = *new std::shared_mutex;

// The value, with `change` applied to each tensor in it, and the CPU for any device.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(map_tensors(each, change));
  return list;
}

std::vector<Tensor> tensors_in(const IValue& value) {
  std::vector<Tensor> found;
  map_tensors(value, [&](const Tensor& x) { return found.emplace_back(x); });
  return found;
}

// A tensor with gaps counts as its whole extent.
Range range_of(const Tensor& x) {
  return {x.const_data_ptr(),
          at::detail::computeStorageNbytes(x.sizes(), x.strides(), x.itemsize())};
}

Tensor with_flags_of(const Tensor& x, Tensor host) {
  host._set_conj(x.is_conj());
  host._set_neg(x.is_neg());
  return host;
}

Tensor host_zeros(const Tensor& x) {
  Tensor host = at::empty_strided(x.sizes(), x.strides(), x.options().device(at::kCPU));
  if (x.numel()) std::memset(host.data_ptr(), 0, range_of(x).nbytes);
  return with_flags_of(x, host);
}

Tensor host_view(const Tensor& x) {
  if (!x.numel()) return host_zeros(x);
  const Location location = hetccl::emulation::locate(range_of(x));
  TORCH_CHECK(location.space == Location::device, "a CUDA tensor is not in device memory");
  return with_flags_of(
      x, at::from_blob(location.data, x.sizes(), x.strides(), x.options().device(at::kCPU)));
}

Tensor host_copy(const Tensor& x) {
  Tensor host = host_zeros(x);
  if (x.numel()) std::memcpy(host.data_ptr(), host_view(x).data_ptr(), range_of(x).nbytes);
  return host;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// Stands for every generator that a call names, so that the default one is not drawn from.
IValue host_generator() {
  static const at::Generator generator = at::detail::createCPUGenerator();
  return generator;
}

// One call of an operator, with host tensors in place of the device's.
struct HostCall {
  OperatorHandle op;
  Stack arguments;

  HostCall(const OperatorHandle& handle, const Stack& given, Tensor (*to_host)(const Tensor&))
      : op(handle) {
    for (const IValue& value : given) {
      arguments.push_back(
          value.isGenerator() ? host_generator() : map_tensors(value, [&](const Tensor& x) {
            if (x.is_cuda()) return to_host(x);
            return x.unsafeGetTensorImpl()->is_wrapped_number() ? x : x.clone();
          }));
    }
  }

  Stack run() const {
    c10::impl::ForceDispatchKeyGuard plain(
        c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset);
    Stack stack = arguments;
    op.callBoxed(stack);
    return stack;
  }
};

struct Rehearsal {
  HostCall call;
  Stack results;
  bool is_final;  // It ran on a copy of the real data, so its results only have to be copied.
};

Rehearsal rehearse(const OperatorHandle& op, const Stack& given) {
  const std::string& name = op.schema().name();
  if (kAssertions.contains(name)) return {HostCall(op, given, host_zeros), {}, false};
  const bool needs_data =
      op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
      op.hasTag(at::Tag::nondeterministic_seeded) || kDataDependent.contains(name);
  if (!needs_data) {
    try {
      HostCall call(op, given, host_zeros);
      return {call, call.run(), false};
    } catch (const c10::Error&) {
      // The zeros may be at fault. If the arguments are, it throws again below.
    }
  }
  c10::cuda::getCurrentCUDAStream().synchronize();
  HostCall call(op, given, host_copy);
  return {call, call.run(), true};
}

c10::Device device_of(const OperatorHandle& op, const Stack& given) {
  c10::Device device(at::kCUDA, c10::cuda::current_device());
  const bool takes_host_indices = op.schema().name().find("index") != std::string::npos;
  for (const IValue& value : given) {
    if (value.isDevice() && value.toDevice().has_index()) device = value.toDevice();
    for (const Tensor& x : tensors_in(value)) {
      if (x.is_cuda()) device = x.device();
      TORCH_CHECK(x.is_cuda() || !x.dim() || takes_host_indices,
                  "Expected all tensors to be on the same device, but ", op.schema().name(),
                  " got one on ", x.device());
    }
  }
  return device;
}

void launch(const std::vector<Range>& reads, const std::vector<Range>& writes,
            std::function<void()> kernel) {
  // The kernel's tensors are freed while torch is known to be alive.
  auto run = [kernel = std::make_shared<std::function<void()>>(std::move(kernel))] {
    std::this_thread::sleep_for(kKernelTime);
    std::shared_lock alive(torch_is_alive);
    c10::InferenceMode unrecorded;
    std::exchange(*kernel, nullptr)();
  };
  try {
    hetccl::emulation::launch(c10::cuda::getCurrentCUDAStream().stream(), reads, writes, run);
  } catch (const std::runtime_error& error) {
    TORCH_CHECK(false, "CUDA error: ", error.what());
  }
}

// The argument that a result is, if it is one.
std::optional<size_t> aliased_argument(const c10::FunctionSchema& schema, size_t result) {
  const auto* alias = schema.returns()[result].alias_info();
  for (size_t i = 0; alias && i < schema.arguments().size(); ++i) {
    const auto* candidate = schema.arguments()[i].alias_info();
    if (candidate && *candidate == *alias) return i;
  }
  return std::nullopt;
}

void emulate(const OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const Stack given = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = device_of(op, given);
  const c10::DeviceGuard on_device(device);
  const Rehearsal rehearsal = rehearse(op, given);

  std::vector<Range> reads, writes;
  std::vector<std::pair<Tensor, Tensor>> copies;  // A place, and what a final rehearsal has for it.
  for (size_t i = 0; i < given.size(); ++i) {
    const auto ours = tensors_in(given[i]), rehearsed = tensors_in(rehearsal.call.arguments[i]);
    const bool written = is_written(schema.arguments()[i]);
    for (size_t j = 0; j < ours.size(); ++j) {
      if (!ours[j].is_cuda()) continue;
      if (written && ours[j].sizes() != rehearsed[j].sizes()) ours[j].resize_(rehearsed[j].sizes());
      if (ours[j].numel()) (written ? writes : reads).push_back(range_of(ours[j]));
      if (written && rehearsal.is_final) copies.emplace_back(host_view(ours[j]), rehearsed[j]);
    }
  }

  std::vector<std::vector<Tensor>> places(rehearsal.results.size());  // Of each new result.
  for (size_t i = 0; i < rehearsal.results.size(); ++i) {
    if (const auto argument = aliased_argument(schema, i)) {
      stack->push_back(given[*argument]);
      continue;
    }
    stack->push_back(map_tensors(rehearsal.results[i], [&](const Tensor& host) {
      Tensor x = at::empty_strided(host.sizes(), host.strides(), host.options().device(device));
      if (x.numel()) writes.push_back(range_of(x));
      places[i].push_back(host_view(x));
      if (rehearsal.is_final) copies.emplace_back(places[i].back(), host);
      return x;
    }));
  }

  if (rehearsal.is_final) {
    return launch(reads, writes, [copies] {
      for (const auto& [place, value] : copies) place.copy_(value);
    });
  }
  launch(reads, writes, [places, call = HostCall(op, given, host_view)] {
    const Stack results = call.run();  // If it throws, the device faults.
    for (size_t i = 0; i < places.size(); ++i) {
      for (size_t j = 0; j < places[i].size(); ++j) places[i][j].copy_(tensors_in(results[i])[j]);
    }
  });
}

// A copy to or from the host is torch's own. It comes back here for any conversion on the device.
void copy(const OperatorHandle& op, Stack* stack) {
  const auto arguments = torch::jit::last(*stack, 3);
  Tensor dst = arguments[0].toTensor(), src = arguments[1].toTensor();
  if (dst.is_cuda() && src.is_cuda() && !src._is_zerotensor()) return emulate(op, stack);
  at::native::copy_(dst, src, arguments[2].toBool());
  torch::jit::drop(*stack, 2);
}

bool launches_a_kernel(const OperatorHandle& op) {
  const auto is_view = [](const c10::Argument& x) { return x.alias_info() && !is_written(x); };
  const std::string& name = op.schema().name();
  const bool is_composed = kComposed.contains(name) && op.schema().overload_name().empty();
  return name.starts_with("aten::") && !kNoKernel.contains(name) && !is_composed &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         std::ranges::none_of(op.schema().returns(), is_view);
}

}  // namespace

extern "C" void replace_kernels() {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } quiet;
  const c10::WarningUtils::WarningHandlerGuard no_warning_of_overrides(&quiet);
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, 0);
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !launches_a_kernel(*op)) continue;
    library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<emulate>());
  }
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<copy>());
  std::atexit([] { torch_is_alive.lock(); });
}

// For torch.cuda._sleep, which is no operator. A cycle lasts a nanosecond.
extern "C" void sleep_on_stream(int64_t cycles) {
  hetccl::emulation::launch(c10::cuda::getCurrentCUDAStream().stream(), {}, {},
                            [=] { std::this_thread::sleep_for(std::chrono::nanoseconds(cycles)); });
}
