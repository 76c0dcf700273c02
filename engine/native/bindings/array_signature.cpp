// Computes a call's array signature, which is equal for calls whose arrays differ only in address.
//
// A signature holds all that Python's checks look at in a dense array. Any other array has none.
#include <nanobind/ndarray.h>

#include <cstring>

#include "bindings/binding.hpp"

namespace hetccl {
namespace {

struct ArraySignature {
  const void* type;
  uint64_t nbytes, dtype, misalignment;
  int32_t device_type, device;
};

struct ArrayInfo {
  uintptr_t address;
  ArraySignature signature;
};

// DLPack's table of C functions, which torch puts on its tensors' type.
struct DlpackExchangeApi {
  uint32_t major_version, minor_version;
  void* unused[4];
  int (*view)(void* object, nb::dlpack::dltensor* out);
};

bool inspect_buffer(PyObject* array, bool writes, ArrayInfo& info) {
  Py_buffer view;
  const int wanted = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writes ? PyBUF_WRITABLE : 0);
  if (PyObject_GetBuffer(array, &view, wanted)) return false;
  info.address = reinterpret_cast<uintptr_t>(view.buf);
  info.signature.nbytes = view.len;
  const size_t length = std::strlen(view.format);
  std::memcpy(&info.signature.dtype, view.format, std::min(length, sizeof info.signature.dtype));
  PyBuffer_Release(&view);
  return length <= sizeof info.signature.dtype;
}

bool returns_false(PyObject* tensor, PyObject* method) {
  return nb::steal(PyObject_CallMethodNoArgs(tensor, method)).is(Py_False);
}

// A view of storage that was freed, as FSDP does it, has its offset for an address.
bool has_storage(PyObject* tensor, uintptr_t address, size_t item_bytes) {
  static PyObject* method = PyUnicode_InternFromString("storage_offset");
  const auto offset = nb::steal(PyObject_CallMethodNoArgs(tensor, method));
  return offset.is_valid() && PyLong_AsSize_t(offset.ptr()) * item_bytes != address;
}

bool inspect_tensor(PyObject* tensor, ArrayInfo& info) {
  static PyObject *table = PyUnicode_InternFromString("__dlpack_c_exchange_api__"),
                  *dtype = PyUnicode_InternFromString("dtype"),
                  *is_neg = PyUnicode_InternFromString("is_neg"),
                  *is_conj = PyUnicode_InternFromString("is_conj");
  const auto capsule = nb::steal(PyObject_GetAttr(nb::handle(tensor).type().ptr(), table));
  if (!capsule.is_valid()) return false;
  const auto* api =
      static_cast<DlpackExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  nb::dlpack::dltensor view;
  if (!api || api->major_version != 1 || !api->view || api->view(tensor, &view)) return false;
  // An NPU's tensor may be tiled in a format of its own, which its strides do not show.
  constexpr int32_t kExtensionDevice = 12;
  if (view.device.device_type == kExtensionDevice) return false;
  int64_t elements = 1;
  for (int axis = view.ndim; axis--; elements *= view.shape[axis]) {
    if (view.strides && view.shape[axis] > 1 && view.strides[axis] != elements) return false;
  }
  info.address = reinterpret_cast<uintptr_t>(view.data) + view.byte_offset;
  info.signature.nbytes = elements * (view.dtype.bits * view.dtype.lanes / 8);
  // DLPack gives some types one name, such as uint4 and uint8. torch has an object for each.
  const auto kind = nb::steal(PyObject_GetAttr(tensor, dtype));
  if (!kind.is_valid()) return false;
  info.signature.dtype = reinterpret_cast<uintptr_t>(kind.ptr());
  info.signature.device_type = view.device.device_type;
  info.signature.device = view.device.device_id;
  const bool is_complex = view.dtype.code == static_cast<uint8_t>(nb::dlpack::dtype_code::Complex);
  if (!has_storage(tensor, info.address, view.dtype.bits / 8)) return false;
  return returns_false(tensor, is_neg) && (!is_complex || returns_false(tensor, is_conj));
}

bool inspect(nb::handle array, bool writes, ArrayInfo& info) {
  if (array.is_none()) return true;
  const bool is_dense = PyObject_CheckBuffer(array.ptr())
                            ? inspect_buffer(array.ptr(), writes, info)
                            : inspect_tensor(array.ptr(), info);
  if (!is_dense) PyErr_Clear();
  info.signature.type = array.type().ptr();
  info.signature.misalignment = info.address % 16;
  return is_dense && info.address;
}

nb::tuple array_signature(nb::handle x, nb::handle out) {
  ArrayInfo src{}, dst{};
  const bool in_place = x.is(out);
  const bool both_dense = inspect(out, true, dst) && (in_place || inspect(x, false, src));
  if (!both_dense) return nb::make_tuple(0, 0, nb::none());
  if (in_place) {
    return nb::make_tuple(dst.address, dst.address,
                          nb::bytes(&dst.signature, sizeof(ArraySignature)));
  }
  const bool overlap = src.address < dst.address + dst.signature.nbytes &&
                       dst.address < src.address + src.signature.nbytes;
  const struct {
    ArraySignature src, dst;
    uint64_t offset;
  } pair{src.signature, dst.signature, overlap ? src.address - dst.address : uint64_t{1} << 63};
  return nb::make_tuple(src.address, dst.address, nb::bytes(&pair, sizeof pair));
}

}  // namespace

void bind_array_signature(nb::module_& m) {
  m.def("array_signature", array_signature, nb::arg().none(), nb::arg().none());
}

}  // namespace hetccl
