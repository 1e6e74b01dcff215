/* Fits both of the emulated boards. */
MEMORY
{
  FLASH : ORIGIN = 0x00000000, LENGTH = 256K
  RAM   : ORIGIN = 0x20000000, LENGTH = 16K - 32
  BACKUP : ORIGIN = 0x20000000 + 16K - 32, LENGTH = 32
}

/* Nothing is loaded here, so a reset leaves it alone. */
_backup = ORIGIN(BACKUP);
