/* Sums a million integers across all ranks. Each rank checks every sum, and prints one. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 1 << 20 };
static int values[COUNT];

int main(int argc, char **argv) {
    int rank, size, length, wrong = 0;
    char host[MPI_MAX_PROCESSOR_NAME];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Get_processor_name(host, &length);
    for (int i = 0; i < COUNT; i++) values[i] = rank + 1 + i;
    MPI_Allreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < COUNT; i++) wrong |= values[i] != size * (size + 1) / 2 + size * i;
    printf("rank %d on %s: sum %d\n", rank, host, values[0]);
    MPI_Finalize();
    return wrong;
}
