/* What the verbs transport promises beyond the conformance suite. It runs in tests/soft_roce/boot's machine alone,
 * whose two devices it knows by name. */
#include "transport/verbs_state.h"
#include "transport_check.h"

#ifdef COVEY_HAS_VERBS

#include <dirent.h>

static covey_verbs_transport *state_of(const fixture *self)
{
    CHECK_STRING(self->ops->name, "verbs");
    return (covey_verbs_transport *)self->transport;
}

/* Rank 1 writes its words to rank 0, whose own they replace. */
static void write_words(fixture *self, const covey_key *key, uint32_t *words, size_t count, int round)
{
    fill_words(words, count, self->rank, round);
    meet(self);
    if (self->rank == 1) {
        const covey_transfer transfer = {0, *key, 0, {.memory = words, .bytes = 4 * count}, 1, 2};
        CHECK_OK(self->ops->write(self->transport, &transfer));
        await_event(self, COVEY_EVENT_DONE, 0, COVEY_OK);
    } else if (self->rank == 0) {
        await_event(self, COVEY_EVENT_LANDED, 1, COVEY_OK);
        check_words(words, count, 1, 0, round);
    }
    meet(self);
}

static void a_large_write_is_not_copied_and_keeps_each_nic_busy(fixture *self)
{
    const covey_verbs_transport *state = state_of(self);
    CHECK_EQUAL(state->rails.count, 2);
    const size_t count = self->rank == 2 ? 1 : state->rails.of[0].attributes.max_msg_sz / 4 + 1001;
    uint32_t *words = new_words(count, self->rank, 0);
    covey_key keys[SIZE];
    share_keys(self, words, 4 * count, 1, COVEY_RIGHT_WRITE, keys);
    write_words(self, &keys[0], words, count, 1);
    CHECK_EQUAL(self->transport->counters.bytes_copied, 0);
    CHECK_EQUAL(self->transport->counters.connections, self->rank == 2 ? 0 : 2);
    for (int rail = 0; rail < 2 && self->rank == 1; rail++) {
        printf("%zu bytes, none copied; %s had %d writes in flight\n", 4 * count, state->rails.of[rail].name,
               (int)state->queues[rail].most_writes);
        CHECK(state->queues[rail].most_writes >= 4);
    }
    self->ops->conceal(self->transport, &keys[self->rank]);
    free(words);
}

static void new_memory_at_an_old_address_is_never_taken_for_the_old(fixture *self)
{
    enum { WORDS = 1 << 16 };
    uint32_t *words = NULL;
    for (int round = 0; round < 3; round++) {
        words = mmap(words, (size_t)4 * WORDS, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED : 0), -1, 0);
        CHECK(words != MAP_FAILED);
        covey_key keys[SIZE];
        share_keys(self, words, round == 2 && self->rank == 1 ? 0 : 4 * WORDS, 1, COVEY_RIGHT_WRITE, keys);
        write_words(self, &keys[0], words, WORDS, round);
        self->ops->conceal(self->transport, &keys[self->rank]);
    }
}

static int count_rdma_descriptors(void)
{
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder != NULL);
    for (const struct dirent *entry = readdir(folder); entry != NULL; entry = readdir(folder)) {
        char target[256] = "";
        count +=
            readlinkat(dirfd(folder), entry->d_name, target, sizeof target - 1) > 0 && strstr(target, "infiniband");
    }
    closedir(folder);
    return count;
}

static void a_forked_child_takes_neither_pages_nor_devices(fixture *self)
{
    enum { WORDS = 1 << 16 };
    uint32_t *words = new_words(WORDS, self->rank, 0);
    covey_key keys[SIZE];
    share_keys(self, words, (size_t)4 * WORDS, 1, COVEY_RIGHT_WRITE, keys);
    CHECK(count_rdma_descriptors() > 0);
    const pid_t child = check_fork();
    if (child == 0) {
        _exit(count_rdma_descriptors());
    }
    write_words(self, &keys[0], words, WORDS, 1);
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    close_transport(self);
    CHECK_EQUAL(count_rdma_descriptors(), 0);
    free(words);
}

static void reopen(fixture *self, const covey_network_site *site)
{
    close_transport(self);
    self->transport = open_network(self, site);
    self->ops = self->transport->ops;
}

static void ranks_with_different_nics_use_those_that_they_can_pair(fixture *self)
{
    enum { WORDS = 1 << 18 };
    covey_network_site site = site_of(self, "nearest");
    site.nearest_nics = self->rank == 0 ? "=rxe1" : "absent";
    reopen(self, &site);
    const covey_rails *rails = &state_of(self)->rails;
    CHECK_EQUAL(rails->count, self->rank == 0 ? 1 : 2);
    CHECK(self->rank != 0 || strcmp(rails->of[0].name, "rxe1") == 0);
    CHECK_EQUAL(rails->of[0].gid.raw[12], 192); /* the IPv4 address, and not the link-local one before it */
    uint32_t *words = new_words(WORDS, self->rank, 0);
    covey_key keys[SIZE];
    share_keys(self, words, (size_t)4 * WORDS, 1, COVEY_RIGHT_WRITE, keys);
    write_words(self, &keys[0], words, WORDS, 1);
    self->ops->conceal(self->transport, &keys[self->rank]);
    free(words);
}

static void settings_choose_ports_and_tls_prefers_tcp(fixture *self)
{
    covey_network_site site = site_of(self, "settings");
    covey_rails rails;
    covey_network_offer offer = {0};
    snprintf(self->settings.verbs_devices, sizeof self->settings.verbs_devices, "^rxe0");
    self->settings.verbs_gid = 0;
    CHECK_OK(covey_rails_open(&site, &rails, &offer));
    CHECK(rails.count == 1 && strcmp(rails.of[0].name, "rxe1") == 0 && rails.of[0].gid_index == 0);
    covey_rails_close(&rails);
    self->settings.verbs_gid = 200;
    CHECK_ERROR(covey_rails_open(&site, &rails, &offer), COVEY_ERROR_UNAVAILABLE, "COVEY_VERBS_GID");

    self->settings.verbs_gid = -1;
    self->settings.transport = COVEY_TRANSPORT_AUTO;
    reopen(self, &site);
    CHECK_STRING(self->ops->name, "tcp"); /* the job is on loopback */
    site.access.is_loopback = false;
    site.access.interfaces = "lo";
    reopen(self, &site);
    CHECK_STRING(self->ops->name, "verbs");
    site.access.uses_tls = true;
    reopen(self, &site);
    CHECK_STRING(self->ops->name, "tcp");
}

#define RUN(body) (check_test_ = #body, puts(#body), on_transport("verbs", CHECK_PROCESSES, body))

int main(void)
{
    if (getenv("SOFT_ROCE") == NULL) {
        check_skip("it needs the machine of tests/soft_roce/boot");
    }
    check_timeout(120);
    RUN(a_large_write_is_not_copied_and_keeps_each_nic_busy);
    RUN(new_memory_at_an_old_address_is_never_taken_for_the_old);
    RUN(a_forked_child_takes_neither_pages_nor_devices);
    RUN(ranks_with_different_nics_use_those_that_they_can_pair);
    RUN(settings_choose_ports_and_tls_prefers_tcp);
}

#else

int main(void)
{
    check_skip("this build lacks the headers of libibverbs");
}

#endif
