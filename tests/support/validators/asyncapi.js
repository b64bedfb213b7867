// Reads a list of AsyncAPI documents, and prints each one's errors.
import { AvroSchemaParser } from "@asyncapi/avro-schema-parser";
import { Parser } from "@asyncapi/parser";
import { json } from "node:stream/consumers";

const WARNING = 1;
const parser = new Parser({ schemaParsers: [AvroSchemaParser()] });
const faults = [];
for (const document of await json(process.stdin)) {
  const { diagnostics } = await parser.parse(document);
  faults.push(diagnostics.filter((d) => d.severity <= WARNING).map((d) => `${d.path.join(".")}: ${d.message}`));
}
console.log(JSON.stringify(faults));
