// Reads the frames of one stream.
#pragma once

#include <cerrno>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "link/checksum.hpp"
#include "link/wire.hpp"
#include "streams/stream.hpp"

namespace hetccl {

class Channel {
 public:
  // With `checksums`, a frame that fails its own is dropped, and the stream is reset. The sender
  // then repeats it, as it does all that a broken connection may have lost.
  Channel(std::unique_ptr<Stream> stream, bool checksums)
      : stream_(std::move(stream)), checksums_(checksums) {}
  Stream& stream() const { return *stream_; }

  // Reading pauses at a frame's header until `is_due(frame)`. `place(frame)` must then bound the
  // payload's length. It returns where the payload goes, null to have it kept in a string, or
  // nothing to refuse the frame, after which no more is read. `take(frame, payload, placed)` gets
  // each whole frame. Reading stops after about a piece, so that one fast stream cannot starve the
  // rest.
  template <class IsDue, class Place, class Take>
  bool read(IsDue is_due, Place place, Take take) {
    bool moved = false;
    for (size_t total = 0; total < kPieceBytes && !refused_; moved = true) {
      if (done_ == sizeof(Frame) && !admitted_) {
        if (!is_due(std::as_const(frame_))) break;
        admit(place(std::as_const(frame_)));
      } else {
        const size_t got = read_some();
        if (!got) break;
        total += got;
      }
      if (is_corrupt()) {
        reject();
      } else if (is_whole()) {
        done_ = 0;
        admitted_ = false;
        const bool placed = std::exchange(place_, nullptr) != nullptr;
        take(Frame(frame_), std::exchange(kept_, {}), placed);
      }
    }
    return moved;
  }

  // If a piece of this message is being read, it goes on in the message's new place.
  void relocate(const Key& key, char* message) {
    if (!place_ || frame_.key != key) return;
    char* piece = message + frame_.size;
    std::memcpy(piece, place_, done_ - sizeof(Frame));
    place_ = piece;
  }

  // Whether `which(frame)` chooses a frame whose payload is being read into its place.
  template <class Which>
  bool is_placing(Which which) const {
    return place_ && which(frame_);
  }

  // Such a payload is kept in a string instead, and its place is not written any more.
  template <class Which>
  void divert(Which which) {
    if (!is_placing(which)) return;
    kept_.assign(std::exchange(place_, nullptr), done_ - sizeof(Frame));
    kept_.resize(frame_.payload);
  }

 private:
  bool is_whole() const { return admitted_ && done_ == sizeof(Frame) + frame_.payload; }

  bool is_corrupt() const {
    if (!checksums_) return false;
    if (!admitted_) return done_ == sizeof(Frame) && frame_.header_crc != header_crc_of(frame_);
    return is_whole() && frame_.payload_crc != payload_crc_;
  }

  void reject() {
    refused_ = true;
    place_ = nullptr;
    stream_->reset(EBADMSG);
  }

  void admit(std::optional<char*> where) {
    refused_ = !where;
    if (refused_) return;
    admitted_ = true;
    payload_crc_ = 0;
    place_ = *where;
    if (!place_) kept_.resize(frame_.payload);
  }

  size_t read_some() {
    size_t got;
    if (admitted_) {
      const size_t at = done_ - sizeof(Frame);
      char* next = (place_ ? place_ : kept_.data()) + at;
      got = stream_->read(next, frame_.payload - at);
      if (checksums_) payload_crc_ = crc32c(next, got, payload_crc_);
    } else {
      got = stream_->read(reinterpret_cast<char*>(&frame_) + done_, sizeof(Frame) - done_);
    }
    done_ += got;
    return got;
  }

  std::unique_ptr<Stream> stream_;
  bool checksums_;
  uint32_t payload_crc_ = 0;  // Of the bytes read so far.
  Frame frame_{};
  size_t done_ = 0;  // The bytes read of the current frame, header included.
  char* place_ = nullptr;
  std::string kept_;
  bool admitted_ = false, refused_ = false;
};

}  // namespace hetccl
