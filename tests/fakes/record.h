/* Both stand-ins append one line a call to the file named by FAKE_LOG, and read their behaviour from variables. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static long setting(const char *name, long otherwise) {
  const char *text = getenv(name);
  return text ? strtol(text, NULL, 0) : otherwise;
}

/* Returns the result that FAKE_RESULT_<function> asks for. */
static int record(const char *function, const char *format, ...) {
  char variable[128];
  FILE *log = getenv("FAKE_LOG") ? fopen(getenv("FAKE_LOG"), "a") : NULL;
  if (log) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(log, "%s ", function);
    vfprintf(log, format, arguments);
    fprintf(log, "\n");
    va_end(arguments);
    fclose(log);
  }
  snprintf(variable, sizeof variable, "FAKE_RESULT_%s", function);
  return setting(variable, 0);
}

#define RECORD(...) record(__func__, __VA_ARGS__)
#define N(value) ((unsigned long)(value))
