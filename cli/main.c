/* The entry point of the moiety executable. `python -m moiety` calls run_command_line itself. */
#include "command.h"

int main(int argc, char **argv)
{
    return run_command_line(argc, argv, NULL);
}
