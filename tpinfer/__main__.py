from tpinfer.cli.main import finish, main

if __name__ == "__main__":
    finish(main())
