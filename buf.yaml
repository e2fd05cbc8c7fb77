version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  except:
    # The folder is a Python package, with the generated code beside the files.
    - DIRECTORY_SAME_PACKAGE
    - PACKAGE_DIRECTORY_MATCH
    # Every RPC and every socket carries the same frames.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
  ignore_only:
    # buf reads DType as two words, and would have D_TYPE_BOOL.
    ENUM_VALUE_PREFIX:
      - protos/tensorwire.proto
