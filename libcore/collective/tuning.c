#include "collective/tuning.h"

#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/integer.h"
#include "base/parse.h"
#include "bootstrap/table_file.h"
#include "comm/call.h"

enum { MOST_RULES = 1024, MOST_LANES = 1024, COLUMNS = 8 };

bool covey_collective_named(const char *name, covey_verb *verb)
{
    for (int each = 0; each <= COVEY_VERB_BARRIER; each++) {
        if (strcmp(name, covey_verb_name((covey_verb)each)) == 0) {
            *verb = (covey_verb)each;
            return true;
        }
    }
    return false;
}

static const char *read_row(void *context, char *const *words, int count)
{
    static const char *const memories[] = {"host", "gpu", NULL};
    covey_planner *planner = context;
    covey_rule rule = {.most_bytes = UINT64_MAX};
    uint64_t ranks = 0;
    uint64_t hosts = 0;
    uint64_t lanes = 0;
    int memory = 0;
    int pattern = 0;
    if (count != COLUMNS || !covey_collective_named(words[0], &rule.verb) ||
        !covey_parse_choice(words[1], memories, &memory) || !covey_parse_integer(words[2], &ranks) ||
        !covey_parse_integer(words[3], &hosts) ||
        (strcmp(words[4], "-") != 0 && !covey_parse_bytes(words[4], &rule.most_bytes)) ||
        !covey_parse_choice(words[5], covey_pattern_names, &pattern) || !covey_parse_integer(words[6], &lanes) ||
        !covey_parse_bytes(words[7], &rule.chunk_bytes)) {
        return "expected \"COLLECTIVE host|gpu RANKS HOSTS MOST_BYTES ALGORITHM LANES CHUNK_BYTES\"";
    }
    if (ranks != (uint64_t)planner->layout->size || hosts != (uint64_t)planner->layout->host_count) {
        return NULL;
    }
    if (planner->rule_count == MOST_RULES) {
        return "there are more than 1024 rows for these ranks and hosts";
    }
    covey_rule *rules = realloc(planner->rules, (size_t)(planner->rule_count + 1) * sizeof rule);
    if (!rules) {
        return "memory ran out";
    }
    rule.on_gpu = memory == 1;
    rule.pattern = (covey_pattern)pattern;
    rule.lanes = (int)covey_smaller(lanes, MOST_LANES);
    planner->rules = rules;
    rules[planner->rule_count++] = rule;
    return NULL;
}

covey_status covey_tuning_read(const char *path, covey_planner *planner)
{
    return covey_table_file_read("COVEY_TUNING_FILE", path, "covey-tuning", 1, read_row, planner);
}

uint64_t covey_tuning_hash(const covey_planner *planner)
{
    uint64_t hash = 0;
    for (int index = 0; index < planner->rule_count; index++) {
        const covey_rule *rule = &planner->rules[index];
        const uint64_t fields[] = {
            hash, rule->verb, rule->on_gpu, rule->most_bytes, rule->pattern, (uint64_t)rule->lanes, rule->chunk_bytes};
        const covey_digest digest = covey_digest_of(fields, sizeof fields);
        memcpy(&hash, digest.bytes, sizeof hash);
    }
    return hash;
}
