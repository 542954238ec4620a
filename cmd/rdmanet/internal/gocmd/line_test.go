package gocmd

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestParse(t *testing.T) {
	for args, want := range map[string]commandLine{
		"":                                  {},
		"build -o":                          {verb: "build"},
		"help build":                        {verb: "help"},
		"-C dir build .":                    {verb: "build", chdir: []string{"-C", "dir"}},
		"build --C=dir .":                   {verb: "build", chdir: []string{"-C", "dir"}},
		"install -race -p 2 a.b/c@v1":       {verb: "install", versioned: "a.b/c@v1"},
		"install -ldflags x=me@host ./cmd":  {verb: "install"},
		"install -- a.b/c@v1":               {verb: "install", versioned: "a.b/c@v1"},
		"run a.b/c@latest -C elsewhere":     {verb: "run", versioned: "a.b/c@latest"},
		"run . me@host":                     {verb: "run"},
		"run a@b.go":                        {verb: "run"},
		"build a.b/c@v1":                    {verb: "build"},
		"test -run a@b . -args -C the-test": {verb: "test"},
	} {
		assert.Equal(t, want, parse(strings.Fields(args)), args)
	}
}

func TestTags(t *testing.T) {
	for _, c := range []struct{ args, goflags, want string }{
		{"build .", "", ""},
		{"build -tags a,b .", "", "a b"},
		{"build -tags=a --tags=b", "", "b"},
		{"build", "-mod=mod -tags=a,b -x", "a b"},
		{"build", "-x '-tags=a b'", "a b"},
		{"build -tags c", "-tags=a", "c"},
		{"build -tags=", "-tags=a", ""},
		{"build -o -tags .", "", ""},
		{"run . -tags a", "", ""},
		{"test ./... -tags a", "", "a"},
		{"test . -args -tags a", "", ""},
		{"test . -- -tags a", "", ""},
	} {
		assert.Equal(t, c.want, strings.Join(parse(strings.Fields(c.args)).tagsWith(c.goflags), " "), "%+v", c)
	}
	assert.Equal(t, []string{"a", "b"}, parse([]string{"build", "-tags", "a b"}).tagsWith(""))
}
