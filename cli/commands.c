/* Finds the subcommand that the command line names, and runs it. */
#include "command.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

static int print_import_help(int argc, char **argv);

static const command import_command = {
    "import", "convert a ColossalAI Mixtral or .bin weights to a safetensors folder",
    "This command reads PyTorch files, so it needs the Python package (docs/pytorch.md):\n"
    "  python -m moiety import --help\n",
    print_import_help};

static int print_import_help(int argc, char **argv)
{
    const bool wants_help =
        argc > 1 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0);
    fputs(import_command.help, wants_help ? stdout : stderr);
    return wants_help ? EXIT_OK : EXIT_BAD_INPUT;
}

static const command *const commands[] = {&train_command,
                                          &eval_command,
                                          &generate_command,
                                          &chat_command,
                                          &plan_command,
                                          &preview_command,
                                          &tokenize_command,
                                          &inspect_command,
                                          &diff_command,
                                          &convert_command,
                                          &report_command,
                                          &import_command,
                                          NULL};

static void print_help(FILE *stream)
{
    fputs("usage: moiety COMMAND [arguments]\n"
          "\n"
          "Trains Mixture-of-Experts transformers, and saves them as Hugging Face model folders.\n"
          "\n"
          "commands:\n",
          stream);
    for (size_t i = 0; commands[i]; i++)
        fprintf(stream, "  %-10s  %s\n", commands[i]->name, commands[i]->summary);
    fputs("\n"
          "options:\n"
          "  --help      print this help or, after a command, the help for that command\n"
          "  --version   print the version and the instruction sets that this CPU can use\n"
          "\n"
          "examples:\n"
          "  moiety train run.yaml train.steps=200\n"
          "  moiety preview run.yaml\n"
          "  mpiexec -n 4 moiety train run.yaml parallel.ep=2\n"
          "  moiety report runs/first\n"
          "  moiety eval runs/first --data heldout.txt\n"
          "  moiety generate runs/first --prompt 'Once upon a time' --temperature 0.8\n"
          "  moiety chat runs/chat\n"
          "  moiety tokenize --tokenizer models/mixtral corpus.jsonl -o corpus.npy\n"
          "  moiety convert runs/first models/first --dtype bf16 --weights-only\n"
          "\n"
          "exit status: 0 success, 1 failure while running, 2 bad usage or input\n",
          stream);
}

static void print_version(void)
{
    printf("moiety %s\ninstruction sets:", moiety_version());
    for (size_t i = 0; moiety_instruction_set(i); i++) printf(" %s", moiety_instruction_set(i));
    putchar('\n');
}

static const command *find_command(const char *name)
{
    for (size_t i = 0; name && commands[i]; i++) {
        if (strcmp(commands[i]->name, name) == 0) return commands[i];
    }
    return NULL;
}

static int dispatch(int argc, char **argv, moiety_comm *world)
{
    if (argc < 2) {
        print_help(stderr);
        return EXIT_BAD_INPUT;
    }
    const char *name = argv[1];
    if (world && find_command(name) == &train_command)
        return train_with_comm(world, argc - 1, argv + 1);
    if (find_command(name)) return find_command(name)->run(argc - 1, argv + 1);
    if (strcmp(name, "--version") == 0) {
        print_version();
    } else if (strcmp(name, "help") == 0 && find_command(argv[2])) {
        fputs(find_command(argv[2])->help, stdout);
    } else if (strcmp(name, "help") == 0 || strcmp(name, "--help") == 0 ||
               strcmp(name, "-h") == 0) {
        print_help(stdout);
    } else {
        fprintf(stderr, "moiety: unknown command '%s'; the commands are", name);
        for (size_t i = 0; commands[i]; i++)
            fprintf(stderr, "%s %s", i ? "," : "", commands[i]->name);
        fputs("\nSee `moiety --help`.\n", stderr);
        return EXIT_BAD_INPUT;
    }
    return EXIT_OK;
}

int run_command_line(int argc, char **argv, moiety_comm *world)
{
    /* A write that exceeds RLIMIT_FSIZE should fail with a message, and not kill the process. */
    signal(SIGXFSZ, SIG_IGN);
    /* NCCL then orders its communicators' kernels itself, so that they can run at the same time. */
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 0);
    const int exit_status = dispatch(argc, argv, world);
    if (fflush(stdout) == 0 && !ferror(stdout)) return exit_status;
    perror("moiety: error: cannot write the result");
    return exit_status == EXIT_OK ? EXIT_FAILED : exit_status;
}
