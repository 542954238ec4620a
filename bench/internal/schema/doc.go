// Package schema has the generated types of the protobuf and FlatBuffers contenders.
// Generating takes Debian's protobuf-compiler and flatbuffers-compiler, and protoc-gen-go.
package schema

//go:generate protoc --go_out=paths=source_relative:. values.proto
//go:generate flatc --go --gen-onefile --go-namespace schema list.fbs
