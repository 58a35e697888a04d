// StripedReads divides the reads from one node between parallel connections. A value that is too
// large for one connection's share is read in stripes: consecutive ranges, one for each connection.
#pragma once

#include <deque>
#include <span>
#include <vector>

#include "protocol/transport/read_values.h"

namespace tiffin::client {

class StripedReads {
 public:
  struct Stream {
    std::vector<transport::ReadRequest*> requests;
    std::uint64_t bytes = 0;
  };

  // `share` is the number of bytes for each connection.
  explicit StripedReads(std::uint64_t share) : share_(share) {}
  StripedReads(const StripedReads&) = delete;
  StripedReads& operator=(const StripedReads&) = delete;

  // `value_size` is what a lookup has reported. If it is out of date, a read in stripes fails.
  void add(transport::ReadRequest& request, std::uint64_t value_size, bool may_stripe);
  // Each is for one call of transport::read_values().
  const std::vector<Stream>& streams() const { return streams_; }
  // Call it when the streams have ended. It sets the size of each request whose stripes have all
  // arrived from one and the same value. The others keep the size 0, as after a failure.
  void join();

 private:
  struct Stripe {
    transport::ReadRequest* whole;
    transport::ReadRequest request;
    std::vector<Target> buffer;
  };

  // Starts another stream if the last one is full.
  Stream& open_stream();

  std::uint64_t share_;
  std::vector<Stream> streams_;
  std::deque<Stripe> stripes_;  // Those of one request are adjacent.
};

}  // namespace tiffin::client
