from swiftrl.cli import main

raise SystemExit(main())
