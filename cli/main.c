/* The moiety command. The Python package has another way in. */
#include "command.h"

int main(int argc, char **argv)
{
    return run_command_line(argc, argv, NULL);
}
