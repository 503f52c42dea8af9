from jobs.radiance_field.cli import main

if __name__ == "__main__":
    main()
