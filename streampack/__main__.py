from streampack.cli.main import main

raise SystemExit(main())
