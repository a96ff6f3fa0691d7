// What a disk can do with O_DIRECT, and emptying the page cache of a folder's files.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <memory>

#include "peer.h"

using namespace peer;

namespace {

// The size of ctxpool's transfers.
constexpr size_t PIECE = 4 << 20;

void require(bool ok, const char* what) {
  if (!ok) throw std::runtime_error(std::string(what) + ": " + std::strerror(errno));
}

struct File {
  const int fd;
  File(const std::string& path, int flags) : fd(open(path.c_str(), flags, 0600)) {
    if (fd < 0 && errno == EINVAL) throw Skip("this file system has no O_DIRECT");
    require(fd >= 0, "open");
  }
  File(const File&) = delete;
  ~File() { close(fd); }
};

// FOLDER BYTES THREADS: bytes a second, written durably and then read. Each thread has a file.
Answer direct(const Request& request) {
  const size_t threads = request.count(2), pieces = std::max<size_t>(1, request.count(1) / threads / PIECE);
  const auto path = [&](size_t thread) { return request.text(0) + "/" + std::to_string(thread); };
  const std::shared_ptr<char> memory(static_cast<char*>(std::aligned_alloc(PIECE, threads * PIECE)), std::free);
  require(memory != nullptr, "aligned_alloc");
  madvise(memory.get(), threads * PIECE, MADV_HUGEPAGE);
  Random().fill(memory.get(), threads * PIECE);

  const auto write = [&](size_t thread) {
    const File file(path(thread), O_WRONLY | O_CREAT | O_EXCL | O_DIRECT);
    require(fallocate(file.fd, 0, 0, pieces * PIECE) == 0 || errno == EOPNOTSUPP, "fallocate");
    for (size_t i = 0; i < pieces; i++) {
      require(pwrite(file.fd, memory.get() + thread * PIECE, PIECE, i * PIECE) == PIECE, "pwrite");
    }
    require(fsync(file.fd) == 0, "fsync");
  };
  const auto read = [&](size_t thread) {
    const File file(path(thread), O_RDONLY | O_DIRECT);
    for (size_t i = 0; i < pieces; i++) {
      require(pread(file.fd, memory.get() + thread * PIECE, PIECE, i * PIECE) == PIECE, "pread");
    }
  };
  const double bytes = threads * pieces * PIECE;
  const auto rate = [&](const auto& work) { return Numbers{bytes / seconds([&] { in_parallel(threads, work); })}; };
  return {rate(write), rate(read)};
}

// FOLDER: drops its files from the page cache, and gives the fraction that the kernel says is still there.
Answer evict(const Request& request) {
  const size_t page = sysconf(_SC_PAGESIZE);
  double cached = 0, total = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(request.text(0))) {
    const size_t bytes = entry.is_regular_file() ? entry.file_size() : 0;
    if (bytes == 0) continue;
    const File file(entry.path(), O_RDONLY);
    errno = posix_fadvise(file.fd, 0, 0, POSIX_FADV_DONTNEED);
    require(errno == 0, "posix_fadvise");
    void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.fd, 0);
    require(mapped != MAP_FAILED, "mmap");
    std::vector<unsigned char> pages((bytes + page - 1) / page);
    require(mincore(mapped, bytes, pages.data()) == 0, "mincore");
    munmap(mapped, bytes);
    cached += std::count_if(pages.begin(), pages.end(), [](unsigned char state) { return state & 1; });
    total += pages.size();
  }
  return {Numbers{total > 0 ? cached / total : 0}};
}

}  // namespace

int main() {
  return serve([] {}, {{"direct", direct}, {"evict", evict}});
}
