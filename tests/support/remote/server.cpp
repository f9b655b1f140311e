// Runs calls of the CPU core that arrive on standard input, so that a build for another processor,
// or one with sanitizers, can take the Python suite. Every buffer is its own allocation, of exactly
// the size that the tensor's storage has.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

extern "C" const char* mx_instruction_set(int rank);

static void receive(void* to, std::size_t size) {
  if (size && std::fread(to, 1, size, stdin) != size) std::exit(0);
}

static std::uint64_t receive_number() {
  std::uint64_t number;
  receive(&number, sizeof number);
  return number;
}

template <class Container>
static Container receive_sized() {
  Container bytes(receive_number() / sizeof(typename Container::value_type), 0);
  receive(bytes.data(), bytes.size() * sizeof(typename Container::value_type));
  return bytes;
}

int main() {
  std::printf("%s\n", mx_instruction_set(0));
  while (std::fflush(stdout) == 0) {
    const auto name = receive_sized<std::string>();
    const auto original = receive_sized<std::vector<std::uint64_t>>();
    auto arguments = original;
    std::vector<std::vector<char>> buffers(receive_number());
    for (auto& buffer : buffers) {
      const std::uint64_t address = receive_number();
      buffer = receive_sized<std::vector<char>>();
      for (std::size_t i = 0; i < original.size(); ++i)
        if (original[i] - address < buffer.size())
          arguments[i] = reinterpret_cast<std::uint64_t>(buffer.data()) + (original[i] - address);
    }
    const auto function = reinterpret_cast<int (*)(const void*)>(dlsym(RTLD_DEFAULT, name.c_str()));
    if (!function || function(arguments.data())) return 1;
    std::putchar('.');
    for (auto& buffer : buffers)
      if (!buffer.empty()) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
}
