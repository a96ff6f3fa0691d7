//! `NativeRecords`, of the module `ctxpool-spark`: the records of a stage's sets, in an object store.

use crate::store::bucket::records::Records;

natives! { spark_NativeRecords;
    plain fn names(folder: String) -> Vec<String> {
        Records::at(&folder)?.names()
    }

    plain fn read(folder: String, name: String) -> Option<String> {
        Records::at(&folder)?.read(&name)
    }

    plain fn create(folder: String, name: String, text: String) -> bool {
        Records::at(&folder)?.create(&name, text)
    }

    plain fn delete(folder: String, name: String) {
        Records::at(&folder)?.delete(&name)
    }
}
