#include "bootstrap/host.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

uint64_t covey_digest_start(covey_digest digest)
{
    uint64_t start;
    memcpy(&start, digest.bytes, sizeof start);
    return start;
}

uint64_t covey_host_machine(void)
{
    const int file = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (file < 0) {
        return 0;
    }
    char text[64];
    const ssize_t length = read(file, text, sizeof text);
    close(file);
    return length > 0 ? covey_digest_start(covey_digest_of(text, (size_t)length)) : 0;
}

uint64_t covey_host_identity(const char *runtime_dir)
{
    const bool has_directory = runtime_dir[0] != '\0';
    if (has_directory) {
        (void)mkdir(runtime_dir, S_IRWXU);
    }
    struct stat scope = {0};
    const bool is_known = stat(has_directory ? runtime_dir : "/proc/thread-self/ns/net", &scope) == 0;
    const uint64_t facts[] = {covey_host_machine(), has_directory, scope.st_dev, scope.st_ino, geteuid()};
    char name[256] = "";
    if (!is_known || facts[0] == 0) {
        gethostname(name, sizeof name - 1);
    }
    return covey_digest_start(covey_digest_with(covey_digest_of(facts, sizeof facts), name));
}
