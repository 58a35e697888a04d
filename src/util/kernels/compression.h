// Lossless compression of arrays of numbers, for the disks and the object store. Each byte position
// of the elements is coded on its own, because exponents are predictable and mantissas are not.
// docs/reference/formats.md specifies the output. Both functions are thread-safe. They allocate
// only in their first calls on a thread, which keeps under 2 MiB until it ends.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

namespace tiffin::kernels {

// Returns the compressed size, or nothing if the value does not shrink by at least a sixteenth.
// `output` has at least the size of `value`. `element_bytes` is 1, 2, 4 or 8, and need not divide
// that size.
std::optional<std::size_t> compress(std::span<const std::byte> value, unsigned element_bytes,
                                    std::span<std::byte> output);

// Returns false unless `compressed` decodes to exactly the size of `value`. Any input is safe, but
// damage can go unnoticed, so the caller must verify a checksum.
bool decompress(std::span<const std::byte> compressed, std::span<std::byte> value);

}  // namespace tiffin::kernels
