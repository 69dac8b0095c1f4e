/* Joining the job that a launcher started. The launcher is recognized by its environment variables,
 * and the module built for its MPI is loaded. With any other MPI, each process would start as a job
 * of one rank. Without a launcher, MPI is never loaded. */
#include "base/integer.h"
#include "base/module.h"
#include "comm/binding.h"
#include "comm/comm.h"

#include <dlfcn.h>
#include <stdlib.h>

typedef struct {
    const char *name, *library, *package;
    const char *runtimes[3]; /* the possible sonames of the MPI library, ending with NULL */
} mpi_kind;

static const mpi_kind open_mpi = {
    "Open MPI", "libmoiety_openmpi.so", "libopenmpi-dev", {"libmpi.so.40"}};
static const mpi_kind mpich = {
    "MPICH", "libmoiety_mpich.so", "libmpich-dev", {"libmpich.so.12", "libmpi.so.12"}};

typedef struct {
    const char *variable;   /* an environment variable that identifies the launcher */
    const char *world_size; /* the variable that holds the world size, if it is set */
    const mpi_kind *mpi;
} launcher;

/* An mpiexec within a Slurm job inherits Slurm's variables, so it is looked for first. */
static const launcher launchers[] = {
    {"OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", &open_mpi},
    {"PMI_SIZE", "PMI_SIZE", &mpich},                 /* MPICH's mpiexec, or srun --mpi=pmi2 */
    {"PMI_PORT", "PMI_SIZE", &mpich},                 /* MPICH's mpiexec -pmi-port */
    {"PMIX_RANK", "SLURM_STEP_NUM_TASKS", &open_mpi}, /* srun --mpi=pmix */
    {"SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_TASKS", NULL},
};

/* Returns 0 if the variable is not set. */
static long number_in_environment(const char *name)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : 0;
}

/* RTLD_GLOBAL is for MPI's own plug-ins. The module is never closed, since MPI leaves handlers
 * installed. The modules in a wheel are not linked to an MPI, so they open only after this
 * machine's MPI library is loaded. */
static void *open_library(const mpi_kind *mpi, const char *path, bool *has_runtime)
{
    const int flags = RTLD_NOW | RTLD_GLOBAL;
    void *library = dlopen(path, flags);
    for (const char *const *runtime = mpi->runtimes; !library && *runtime; runtime++) {
        if (dlopen(*runtime, flags)) *has_runtime = true;
        library = dlopen(path, flags);
    }
    return library;
}

static moiety_status load(const mpi_kind *mpi, transport **out, moiety_error *err)
{
    const file_path path = module_path(mpi->library);
    if (!path_exists(path.text))
        return REFUSE(
            err,
            "this job was started by a launcher for %s, and moiety was built without "
            "that MPI: there is no %s in %s; install %s and build moiety again, or use the "
            "mpiexec of the MPI that it was built with",
            mpi->name, mpi->library, module_folder().text, mpi->package);

    bool has_runtime = false;
    void *library = open_library(mpi, path.text, &has_runtime);
    if (!library && !has_runtime)
        return REFUSE(
            err,
            "this job was started by a launcher for %s, whose library %s cannot be loaded; install "
            "%s on every host, or add the folder of its libraries to LD_LIBRARY_PATH",
            mpi->name, mpi->runtimes[0], mpi->name);
    transport_opener *opener = NULL;
    if (library) *(void **)&opener = dlsym(library, TRANSPORT_OPENER);
    if (!opener)
        return REFUSE(err, "cannot use %s: %s; install %s, or build moiety again", path.text,
                      dlerror(), mpi->name);
    moiety_error why;
    *out = opener(&why);
    return *out ? MOIETY_OK : REFUSE(err, "cannot start %s: %s", mpi->name, why.message);
}

static moiety_status join(moiety_comm **out, const launcher *l, moiety_error *err)
{
    const long world_size = number_in_environment(l->world_size);
    if (l->mpi == &open_mpi) undo_default_binding();
    if (world_size == 1) return MOIETY_OK;
    if (!l->mpi)
        return REFUSE(err,
                      "srun started %ld tasks that have no way to find each other; add --mpi=pmix "
                      "for Open MPI or --mpi=pmi2 for MPICH, or -n 1 for a single process",
                      world_size);
    transport *t = NULL;
    moiety_status status = load(l->mpi, &t, err);
    if (status) return status;
    if (world_size > 1 && t->size != world_size)
        status = REFUSE(err,
                        "the launcher started %ld processes, but %s finds a job of %d; use the "
                        "mpiexec of the same MPI that moiety was built with",
                        world_size, l->mpi->name, t->size);
    if (!status && t->size > 1) status = comm_new(out, t, err);
    if (!*out) t->close(t);
    return status;
}

moiety_status moiety_comm_open(moiety_comm **out, moiety_error *err)
{
    *out = NULL;
    for (size_t i = 0; i < COUNT_OF(launchers); i++) {
        if (getenv(launchers[i].variable)) return join(out, &launchers[i], err);
    }
    return MOIETY_OK;
}
