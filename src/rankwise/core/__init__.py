"""Small tools that every package uses: files, locks, processes, the console and the device."""
