/* Sums a million integers across all ranks. Each rank checks every sum, and prints one with its variables. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1 << 20 };
static int values[COUNT];

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value ? value : "unset";
}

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
    printf("rank %d on %s: sum %d, with %s %s %s %s %s\n", rank, host, values[0], variable("MASTER_ADDR"),
           variable("MASTER_PORT"), variable("NCCL_SOCKET_IFNAME"), variable("NCCL_SOCKET_FAMILY"),
           variable("GLOO_SOCKET_IFNAME"));
    MPI_Finalize();
    return wrong;
}
