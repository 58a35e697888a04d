// The secrets that a node accepts, and what each of them opens.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "tiffin/result.h"

namespace tiffin::transport {

struct Grant {
  bool is_confined() const { return !tenant.empty(); }
  // Fails unless the namespace may be read, or written. The error names what is allowed.
  Status check(std::string_view namespace_name, bool writes) const;
  bool operator==(const Grant&) const = default;

  std::string tenant;  // The namespace that holds all that it opens. If empty, it opens everything.
  bool may_write = true;
};

// Who is at the other end of an accepted connection.
struct Caller {
  std::string key_id;  // Empty if the node has no token.
  Grant grant;
};

// Names a secret without revealing it. It is empty for an empty secret.
std::string key_id_of(std::string_view secret);

class Keyring {
 public:
  struct Entry {
    std::string secret;
    Grant grant;
  };

  // Returns false if the secret is there already, with another grant.
  bool add(const std::string& secret, const Grant& grant = {});
  bool is_empty() const { return entries_.empty(); }
  // Returns null for an unknown id.
  const Entry* find(std::string_view key_id) const;
  // Whether a caller that an earlier keyring accepted would get the same grant now.
  bool still_accepts(const Caller& caller) const;

 private:
  std::map<std::string, Entry, std::less<>> entries_;
};

}  // namespace tiffin::transport
