// Writes zod.jsonl: npm install zod zod-to-json-schema && node zod.mjs > zod.jsonl
import { z as z4 } from "zod/v4";
import { z as z3 } from "zod/v3";
import { zodToJsonSchema } from "zod-to-json-schema";

const inBoth = (z) => {
  const tree = z.object({ name: z.string(), children: z.lazy(() => z.array(tree).max(1)) });
  const tagged = (tag) => z.object({ kind: z.literal(tag), size: z.number().int().min(0).max(9) });
  return {
    ...Object.fromEntries(
      ["email", "url", "uuid", "cuid", "cuid2", "ulid", "nanoid", "datetime", "date", "time", "duration", "base64", "emoji", "jwt"]
        .map((format) => [format, z.string()[format]()]),
    ),
    regex: z.string().regex(/^[a-c]{2}\d$/),
    affixes: z.string().startsWith("a").endsWith("z").max(9),
    integer: z.number().int(),
    positive: z.number().positive().lt(1),
    multiple: z.number().multipleOf(5).min(0).max(50),
    enum: z.enum(["a", "b"]),
    literal: z.literal(3),
    nullable: z.boolean().nullable(),
    optional: z.boolean().optional(),
    default: z.boolean().default(true),
    tuple: z.tuple([z.boolean(), z.null()]),
    array: z.array(z.boolean()).min(1).max(3),
    record: z.record(z.string(), z.boolean()),
    "record by enum": z.record(z.enum(["a", "b"]), z.boolean()),
    "record by pattern": z.record(z.string().regex(/^x[0-3]$/), z.boolean()),
    union: z.union([z.boolean(), z.literal("a")]),
    "tagged union": z.discriminatedUnion("kind", [tagged("cat"), tagged("dog")]),
    intersection: z.intersection(z.number().int().min(0), z.number().max(9)),
    any: z.any(),
    "strict object": z.object({ a: z.null() }).strict(),
    recursive: tree,
  };
};
const newer = { ipv4: z4.ipv4(), ipv6: z4.ipv6(), cidr: z4.cidrv4(), hostname: z4.hostname(), json: z4.json(), int32: z4.int32() };

for (const [name, type] of Object.entries({ ...inBoth(z4), ...newer }))
  console.log(JSON.stringify({ name: `zod 4 ${name}`, schema: z4.toJSONSchema(z4.object({ value: type })) }));
for (const [name, type] of Object.entries({ ...inBoth(z3), set: z3.set(z3.boolean()), map: z3.map(z3.null(), z3.null()) }))
  console.log(JSON.stringify({ name: `zod 3 ${name}`, schema: zodToJsonSchema(z3.object({ value: type })) }));
