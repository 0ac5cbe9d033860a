/* An example: main [WEIGHTS [INPUT... [OUTPUT...]]]
 *
 * Each file holds one tensor's raw bytes, in the order of the tables in model.h. With no input
 * files the model runs on zeros. The first values of each output are printed.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

static void fail(const char *subject, const char *reason) {
    fprintf(stderr, "%s: %s\n", subject, reason);
    exit(EXIT_FAILURE);
}

static void *zeros(const ${name}_tensor *tensor) {
    void *data = calloc(1, tensor->bytes + 1);
    if (!data) fail(tensor->name, "there is not enough memory");
    return data;
}

static void load(const char *path, const ${name}_tensor *tensor, void *data) {
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "it cannot be opened");
    if (fread(data, 1, tensor->bytes, file) != tensor->bytes || fgetc(file) != EOF) {
        fprintf(stderr, "%s: the input %s takes %zu bytes\n", path, tensor->name, tensor->bytes);
        exit(EXIT_FAILURE);
    }
    fclose(file);
}

static void save(const char *path, const ${name}_tensor *tensor, const void *data) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, tensor->bytes, file) != tensor->bytes || fclose(file))
        fail(path, "it cannot be written");
}

static void show(const ${name}_tensor *tensor, const void *data) {
    int64_t count = 1;
    printf("%s %s[", tensor->name, tensor->dtype);
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        printf("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
        count *= tensor->shape[axis];
    }
    printf("]");
    for (int64_t i = 0; i < count && i < 8; i++) {
        if (!strcmp(tensor->dtype, "float32")) printf(" %g", ((const float *)data)[i]);
        if (!strcmp(tensor->dtype, "int64")) printf(" %" PRId64, ((const int64_t *)data)[i]);
    }
    printf("\n");
}

int main(int argc, char **argv) {
    const int first_input = 2, first_output = first_input + ${NAME}_INPUTS;
    const char *weights = argc > 1 ? argv[1] : "weights.bin", *error;
    void *inputs[${NAME}_INPUTS + 1], *outputs[${NAME}_OUTPUTS + 1];
    if (argc > first_input && argc != first_output && argc != first_output + ${NAME}_OUTPUTS)
        fail("usage", "main [WEIGHTS [INPUT... [OUTPUT...]]], with one file for each tensor");

    ${name}_state *state = ${name}_open(weights, &error);
    if (!state) fail(weights, error);
    for (int i = 0; i < ${NAME}_INPUTS; i++) {
        inputs[i] = zeros(&${name}_inputs[i]);
        if (argc > first_input) load(argv[first_input + i], &${name}_inputs[i], inputs[i]);
    }
    for (int i = 0; i < ${NAME}_OUTPUTS; i++) outputs[i] = zeros(&${name}_outputs[i]);

    if ((error = ${name}_run(state, (const void *const *)inputs, outputs))) fail(argv[0], error);

    for (int i = 0; i < ${NAME}_OUTPUTS; i++) {
        show(&${name}_outputs[i], outputs[i]);
        if (argc > first_output) save(argv[first_output + i], &${name}_outputs[i], outputs[i]);
        free(outputs[i]);
    }
    for (int i = 0; i < ${NAME}_INPUTS; i++) free(inputs[i]);
    ${name}_close(state);
    return EXIT_SUCCESS;
}
