/* Finding the subcommand, and running it. */
#include "command.h"

#include <signal.h>
#include <string.h>

static int import_elsewhere(int argc, char **argv);

static const command import_command = {
    "import", "turn a ColossalAI Mixtral, or .bin weights, into a safetensors folder",
    "This reads PyTorch's files, and so needs the Python package (docs/pytorch.md):\n"
    "  python -m moiety import --help\n",
    import_elsewhere};

static int import_elsewhere(int argc, char **argv)
{
    const bool asks = argc > 1 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0);
    fputs(import_command.help, asks ? stdout : stderr);
    return asks ? EXIT_DONE : EXIT_BAD_INPUT;
}

static const command *const commands[] = {&train_command,
                                          &eval_command,
                                          &generate_command,
                                          &plan_command,
                                          &tokenize_command,
                                          &inspect_command,
                                          &diff_command,
                                          &convert_command,
                                          &report_command,
                                          &import_command,
                                          NULL};

static void print_help(FILE *to)
{
    fputs("usage: moiety COMMAND [arguments]\n"
          "\n"
          "Trains Mixture-of-Experts transformers into folders that Hugging Face transformers "
          "opens.\n"
          "\n"
          "commands:\n",
          to);
    for (size_t i = 0; commands[i]; i++)
        fprintf(to, "  %-10s  %s\n", commands[i]->name, commands[i]->summary);
    fputs("\n"
          "options:\n"
          "  --help      this text; after a command, that command's\n"
          "  --version   the version, and the instruction sets that run here\n"
          "\n"
          "examples:\n"
          "  moiety train run.yaml train.steps=200\n"
          "  mpiexec -n 4 moiety train run.yaml parallel.ep=2\n"
          "  moiety report runs/first\n"
          "  moiety eval runs/first --data heldout.txt\n"
          "  moiety generate runs/first --prompt 'Once upon a time' --temperature 0.8\n"
          "  moiety tokenize --tokenizer models/mixtral corpus.jsonl -o corpus.npy\n"
          "  moiety convert runs/first models/first --dtype bf16 --weights-only\n"
          "\n"
          "exit status: 0 done, 1 failed while running, 2 bad usage or input\n",
          to);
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
    const char *word = argv[1];
    if (world && find_command(word) == &train_command) return train_in(world, argc - 1, argv + 1);
    if (find_command(word)) return find_command(word)->run(argc - 1, argv + 1);
    if (strcmp(word, "--version") == 0) {
        print_version();
    } else if (strcmp(word, "help") == 0 && find_command(argv[2])) {
        fputs(find_command(argv[2])->help, stdout);
    } else if (strcmp(word, "help") == 0 || strcmp(word, "--help") == 0 ||
               strcmp(word, "-h") == 0) {
        print_help(stdout);
    } else {
        fprintf(stderr, "moiety: unknown command '%s'; there are", word);
        for (size_t i = 0; commands[i]; i++)
            fprintf(stderr, "%s %s", i ? "," : "", commands[i]->name);
        fputs("\nSee `moiety --help`.\n", stderr);
        return EXIT_BAD_INPUT;
    }
    return EXIT_DONE;
}

int run_command_line(int argc, char **argv, moiety_comm *world)
{
    /* Past a file-size limit, a write should fail with a message rather than kill the process. */
    signal(SIGXFSZ, SIG_IGN);
    const int outcome = dispatch(argc, argv, world);
    if (fflush(stdout) == 0 && !ferror(stdout)) return outcome;
    perror("moiety: error: cannot write the result");
    return outcome == EXIT_DONE ? EXIT_FAILED : outcome;
}
