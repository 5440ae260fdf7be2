"""The elementwise linear recurrence, as a primitive with a serial and a parallel form."""
