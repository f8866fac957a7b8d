"""The entry point of the `sweeper` command and of `python -m sweeper`."""

from sweeper.runtime.import_path import working_folder_last


@working_folder_last()
def main() -> None:
    from sweeper import cli

    cli.main()


if __name__ == "__main__":
    main()
