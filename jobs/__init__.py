"""The jobs that ship with launcher. They use only what `launcher` exports."""
