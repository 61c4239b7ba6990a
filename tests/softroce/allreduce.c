/* Sums 1 MiB over all ranks, four times, and checks the sums. */
#include <mpi.h>
#include <stdio.h>

enum { COUNT = 1 << 18 };
static int own[COUNT], sums[COUNT];

int main(int argc, char **argv)
{
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (int i = 0; i < COUNT; i++)
		own[i] = i + rank;
	for (int round = 0; round < 4; round++)
		MPI_Allreduce(own, sums, COUNT, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < COUNT; i++)
		if (sums[i] != ranks * i + ranks * (ranks - 1) / 2)
			MPI_Abort(MPI_COMM_WORLD, 1);
	printf("rank %d of %d has the sums\n", rank, ranks);
	return MPI_Finalize();
}
