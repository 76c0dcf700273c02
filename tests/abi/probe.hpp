// Writes C types as JSON, keeping only what decides how a value is passed.
#pragma once

#include <cstddef>
#include <iostream>
#include <string>
#include <type_traits>

#define PROBE_QUOTE(name) #name
#define PROBE_SYMBOL(name) "\"" PROBE_QUOTE(name) "\""  // After the header's macros.

namespace probe {

template <class T>
std::string shape();

inline std::string triple(const std::string& kind, size_t size, const std::string& inner = "null") {
  return "[\"" + kind + "\"," + std::to_string(size) + "," + inner + "]";
}

template <class T>
std::string shape() {
  if constexpr (std::is_function_v<T> || !requires { sizeof(T); } || std::is_void_v<T>) {
    return triple("opaque", 0);
  } else if constexpr (std::is_pointer_v<T>) {
    return triple("pointer", sizeof(T), shape<std::remove_cv_t<std::remove_pointer_t<T>>>());
  } else if constexpr (std::is_array_v<T>) {
    return triple("array", sizeof(T), shape<std::remove_extent_t<T>>());
  } else if constexpr (std::is_enum_v<T>) {
    return triple("enum", sizeof(T));
  } else if constexpr (std::is_same_v<T, char>) {
    return triple("char", sizeof(T));
  } else if constexpr (std::is_integral_v<T>) {
    return triple(std::is_signed_v<T> ? "signed" : "unsigned", sizeof(T));
  } else if constexpr (std::is_floating_point_v<T>) {
    return triple("float", sizeof(T));
  } else {
    return triple("struct", sizeof(T));
  }
}

// The result, and then the arguments.
template <class Result, class... Arguments>
std::string signature(std::type_identity<Result(Arguments...)>) {
  return "[" + (shape<Result>() + ... + ("," + shape<Arguments>())) + "]";
}

template <class... Parts>
void answer(const char* name, const Parts&... parts) {
  std::cout << "[\"" << name << '"';
  ((std::cout << ',' << parts), ...) << "]\n";
}

}  // namespace probe

#define PROBE_FUNCTION(name) \
  probe::answer(#name, PROBE_SYMBOL(name), probe::signature(std::type_identity<decltype(name)>()))
#define PROBE_CONSTANT(name) probe::answer(#name, +(name))
#define PROBE_STRUCT(name) probe::answer(#name, sizeof(name))
#define PROBE_FIELD(name, field) \
  probe::answer(#name "." #field, offsetof(name, field), probe::shape<decltype(name::field)>())
