/* Shows control characters as escapes. */
#include "escaping.h"

#include <unistd.h>

enum { C1_LEAD = 0xc2 };

text_printer printer_for_stdout(void)
{
    return (text_printer){.escapes = isatty(STDOUT_FILENO), .newline = "\n"};
}

static void print_byte(text_printer *p, unsigned char byte)
{
    if (p->holds_lead && byte >= 0x80 && byte < 0xa0) {
        p->holds_lead = false;
        printf("\\u%04x", byte);
        return;
    }
    print_end(p);
    if (byte == C1_LEAD)
        p->holds_lead = true;
    else if (byte == '\n')
        fputs(p->newline, stdout);
    else if ((byte < ' ' && byte != '\t') || byte == 0x7f)
        printf("\\x%02x", byte);
    else
        putchar(byte);
}

void print_piece(text_printer *p, text_span text)
{
    if (!p->escapes) fwrite(text.bytes, 1, text.size, stdout);
    for (size_t i = 0; p->escapes && i < text.size; i++)
        print_byte(p, (unsigned char)text.bytes[i]);
}

void print_end(text_printer *p)
{
    if (p->holds_lead) putchar(C1_LEAD);
    p->holds_lead = false;
}
