/* The planned graph, for model.c alone. C has no empty arrays, so each table ends with a mark. */

/* One block holds the weights, the arena that tensors share, and the kernels' scratch memory. */
#define WEIGHTS INT64_C(0)
#define ARENA (WEIGHTS + WEIGHTS_BYTES)
#define SCRATCH (ARENA + $arena_bytes)
#define MEMORY_BYTES (SCRATCH + $scratch_bytes)
#define WEIGHTS_BYTES $weights_bytes
#define WEIGHTS_CHECKSUM UINT64_C($checksum)

const ${name}_tensor ${name}_inputs[] = {
$inputs
    {NULL, NULL, 0, NULL, 0},
};
const ${name}_tensor ${name}_outputs[] = {
$outputs
    {NULL, NULL, 0, NULL, 0},
};
static const int64_t input_places[] = {
$input_places
    -1,
};
static const int64_t output_places[] = {
$output_places
    -1,
};

$kernels

static const struct step steps[] = {
$steps
    {NULL, 0, 0, NULL},
};

/* Of each step in turn. An array is its place, its rank, its shape and its strides in bytes. */
static const int64_t arguments[] = {
$arguments
    -1,
};

/* Which of the arguments are places in the block, to be turned into addresses at start-up. */
static const ptrdiff_t addresses[] = {
$addresses
    -1,
};
