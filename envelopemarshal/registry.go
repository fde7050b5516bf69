package envelopemarshal

import (
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/pgmill/pgmill/internal/failure"
	"github.com/pgmill/pgmill/internal/wire"
)

// Registration is a contract, an upcaster or a codec for [New], which takes
// them in any order. Wherever one names a type, T and *T mean the same.
type Registration func(*builder) error

// contract is one version of a name.
type contract struct {
	name    string
	version int
	goType  reflect.Type
	media   string

	// next is nil for the newest version. upcast takes a pointer to goType and
	// returns a value of next's type, or a pointer to one.
	next   *contract
	upcast func(any) (any, error)
}

func (c *contract) String() string { return fmt.Sprintf("%s v%d (%v)", c.name, c.version, c.goType) }

type builder struct {
	*Marshaler
	// media is the media type of the contracts being added.
	media string
	// links run once every contract is known.
	links []func() error
}

// Contract pins T to a stable name and version. T can then be renamed or moved
// without any change on the wire.
func Contract[T any](name string, version int) Registration {
	return func(b *builder) error { return b.addContract(typeFor[T](), name, version) }
}

// Derived names T after its module and its Go name: OrderPlacedV2 in module
// Ordering is version 2 of ordering.order-placed. With no suffix the version is 1.
func Derived[T any](module string) Registration {
	return func(b *builder) error {
		t := typeFor[T]()
		name, version, err := derive(module, t.Name())
		if err != nil {
			return failure.Config(t.String(), "%v", err)
		}
		return b.addContract(t, name, version)
	}
}

// Upcast turns one version of a name into a later one. Every version but the
// newest needs exactly one.
func Upcast[From, To any](upcast func(From) (To, error)) Registration {
	return func(b *builder) error {
		if upcast == nil {
			return failure.Config("Upcast", "the function is nil")
		}
		b.links = append(b.links, func() error {
			return b.link(typeFor[From](), typeFor[To](), func(old any) (any, error) {
				if value, ok := old.(*From); ok {
					return upcast(*value)
				}
				return upcast(old.(From))
			})
		})
		return nil
	}
}

// New returns a Marshaler for the registrations, or an error matching
// pgmill.ErrConfig that lists what is wrong with them.
func New(registrations ...Registration) (*Marshaler, error) {
	b := builder{media: wire.JSON, Marshaler: &Marshaler{
		byType: map[reflect.Type]*contract{},
		byName: map[string]map[int]*contract{},
		codecs: map[string]Codec{},
	}}
	if err := b.add(registrations); err != nil {
		return nil, err
	}
	if err := b.chain(); err != nil {
		return nil, err
	}
	if _, replaced := b.codecs[wire.JSON]; !replaced {
		b.codecs[wire.JSON] = jsonCodec
	}
	return b.Marshaler, nil
}

// MustNew is [New] for a package-level variable. It panics on an error.
func MustNew(registrations ...Registration) *Marshaler {
	m, err := New(registrations...)
	if err != nil {
		panic(err)
	}
	return m
}

func (b *builder) add(registrations []Registration) error {
	var errs []error
	for _, register := range registrations {
		if register == nil {
			return failure.Config("Registration", "it is nil")
		}
		errs = append(errs, register(b))
	}
	return errors.Join(errs...)
}

func (b *builder) addContract(t reflect.Type, name string, version int) error {
	if err := checkName(name); err != nil {
		return failure.Config(t.String(), "%v", err)
	}
	switch {
	case t.Kind() == reflect.Interface || t.Kind() == reflect.Pointer:
		return failure.Config(t.String(), "a contract needs a concrete type")
	case version < 1 || version > maxVersion:
		return failure.Config(t.String(), "the version is %d, want %s", version, wantVersion)
	case b.byType[t] != nil:
		return failure.Config(t.String(), "it is already registered as %v", b.byType[t])
	case b.byName[name][version] != nil:
		return failure.Config(t.String(), "its name and version are taken by %v", b.byName[name][version])
	}
	if b.byName[name] == nil {
		b.byName[name] = map[int]*contract{}
	}
	c := &contract{name: name, version: version, goType: t, media: b.media}
	b.byType[t], b.byName[name][version] = c, c
	return nil
}

// link admits only steps to a higher version, which rules out cycles.
func (b *builder) link(fromType, toType reflect.Type, upcast func(any) (any, error)) error {
	field := fmt.Sprintf("Upcast from %v to %v", fromType, toType)
	from, to := b.byType[fromType], b.byType[toType]
	switch {
	case from == nil || to == nil:
		return failure.Config(field, "both types need a contract")
	case from.name != to.name:
		return failure.Config(field, "%s and %s are different names", from.name, to.name)
	case to.version <= from.version:
		return failure.Config(field, "v%d is not later than v%d, so the chain could cycle", to.version, from.version)
	case from.next != nil:
		return failure.Config(field, "the chain would fork: there is already an upcaster to %v", from.next)
	}
	from.next, from.upcast = to, upcast
	return nil
}

// chain links the versions and checks that each leads to the newest.
func (b *builder) chain() error {
	for _, link := range b.links {
		if err := link(); err != nil {
			return err
		}
	}
	for name, versions := range b.Versions() {
		for _, version := range versions[:len(versions)-1] {
			if c := b.byName[name][version]; c.next == nil {
				return failure.Config(c.String(), "it has no Upcast to a later version, so no handler could read it")
			}
		}
	}
	return nil
}

// Versions returns every stable name with all of its known versions, oldest first.
func (m *Marshaler) Versions() map[string][]int {
	versions := make(map[string][]int, len(m.byName))
	for name, contracts := range m.byName {
		versions[name] = slices.Sorted(maps.Keys(contracts))
	}
	return versions
}

func (m *Marshaler) contractOf(v any) (*contract, error) {
	if c := m.byType[deref(reflect.TypeOf(v))]; c != nil {
		return c, nil
	}
	return nil, fmt.Errorf("%w: register %T with Contract or Derived", ErrUnknownContract, v)
}

func typeFor[T any]() reflect.Type { return deref(reflect.TypeFor[T]()) }

func deref(t reflect.Type) reflect.Type {
	if t != nil && t.Kind() == reflect.Pointer {
		return t.Elem()
	}
	return t
}
