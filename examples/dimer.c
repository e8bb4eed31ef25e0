/* The energy and the forces of two atoms, from a library that gcomp.export.to_native wrote to DIRECTORY:
 * cc dimer.c -I DIRECTORY -L DIRECTORY -Wl,-rpath,DIRECTORY -lmodel */
#include <stdio.h>

#include "model.h"

int main(void) {
    int64_t species[] = {0, 1}, senders[] = {0, 1}, receivers[] = {1, 0};
    model_real vectors[] = {0, 0, -1.2, 0, 0, 1.2}, energy, forces[2 * 3];
    int status = model_compute(2, 2, species, vectors, senders, receivers, &energy, NULL, forces, NULL);
    if (status != MODEL_OK) {
        fprintf(stderr, "model_compute returned %d\n", status);
        return 1;
    }
    printf("energy: %.9g\n", energy);
    for (int atom = 0; atom < 2; atom++) printf("force on atom %d along z: %.9g\n", atom, forces[3 * atom + 2]);
    return 0;
}
